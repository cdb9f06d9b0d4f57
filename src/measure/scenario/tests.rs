//! Tests of loading and selecting scenarios, and of their documentation.

use std::collections::BTreeSet;
use std::fs;

use super::*;
use crate::config::BackendKind;

const MANUAL: &str = include_str!("../../../docs/scenarios.md");
const HEAD: &str = "id: mine\nguarantee: lan-unreachable\ntitle: Mine\nsteps:\n";

fn read(text: &str) -> Result<Scenario, yaml::Error> {
    Scenario::read(&yaml::Source::new("mine.yaml", text), "mine.yaml")
}

#[test]
fn every_built_in_scenario_has_a_sabotage_on_each_of_its_backends() {
    for scenario in load(&[]).unwrap() {
        for backend in [BackendKind::Qemu, BackendKind::Lima, BackendKind::Orbstack] {
            let sabotaged = scenario
                .sabotage
                .iter()
                .any(|sabotage| applies_to(&sabotage.backends, backend));
            assert!(
                sabotaged || !applies_to(&scenario.backends, backend),
                "{} on {backend}",
                scenario.id
            );
        }
        assert!(
            scenario.file.ends_with(&format!("/{}.yaml", scenario.id)),
            "{}",
            scenario.file
        );
    }
}

#[test]
fn the_gate_keeps_its_ids() {
    let scenarios = load(&[]).unwrap();
    let gate: BTreeSet<_> = Selection::default()
        .apply(&scenarios)
        .unwrap()
        .iter()
        .map(|(scenario, _)| &*scenario.id)
        .collect();
    let ids = "delegated-read no-table-c no-drop-filter no-self-path egress-refused revocation metadata-reject \
               closed-rebringup drift-detection tree-only hypervisor";
    assert_eq!(gate, ids.split(' ').collect());
}

#[test]
fn the_manual_names_every_scenario_under_its_guarantee() {
    let manual = include_str!("../../../docs/guarantees.md");
    for Scenario { id, guarantee, .. } in load(&[]).unwrap() {
        let section = manual
            .split("\n### ")
            .find(|section| section.starts_with(&format!("`{guarantee}`")));
        assert!(
            section.is_some_and(|section| section.contains(&format!("`{id}`"))),
            "{guarantee} lacks {id}"
        );
    }
}

#[test]
fn the_manual_has_every_key_and_its_examples_load() {
    let blocks: Vec<_> = MANUAL
        .split("```yaml\n")
        .skip(1)
        .map(|rest| rest.split("```").next().unwrap())
        .collect();
    assert!(!blocks.is_empty());
    for block in blocks {
        read(block).unwrap_or_else(|error| panic!("{error}"));
    }
    let schema = schema().to_value();
    for definition in schema["$defs"]
        .as_object()
        .unwrap()
        .values()
        .chain([&schema])
    {
        for key in definition["properties"]
            .as_object()
            .into_iter()
            .flat_map(|keys| keys.keys())
        {
            assert!(
                MANUAL.contains(&format!("`{key}`")),
                "docs/scenarios.md lacks `{key}`"
            );
        }
    }
}

#[test]
fn the_published_schema_is_current() {
    let published: serde_json::Value =
        serde_json::from_str(include_str!("../../../docs/scenario.schema.json")).unwrap();
    assert!(
        published == schema().to_value(),
        "run `lever scenario schema > docs/scenario.schema.json`"
    );
}

#[test]
fn a_mistake_gets_its_line_and_a_suggestion() {
    let mint =
        "  - { name: m, mint: { as: manager, for: worker, tool: db, op: read, save: token } }\n";
    let mistakes = [
        "  - { name: a, prob: { from: guest, tcp: admin, expect: dropped } }".to_owned(),
        "  - { name: a, probe: { from: gest, tcp: admin, expect: dropped } }".to_owned(),
        "  - { name: a, probe: { from: guest, tcp: admn, expect: dropped } }".to_owned(),
        "  - { name: a, probe: { from: guest, tcp: example.com:80, expect: dropped } }".to_owned(),
        "  - { name: a, probe: { from: guest, tcp: 127.0.0.1:80, expect: dropped } }".to_owned(),
        "  - { name: a, probe: { from: guest, expect: dropped } }".to_owned(),
        "  - { name: a, probe: { from: [], tcp: admin, expect: dropped } }".to_owned(),
        "  - { name: a, probe: { from: guest, udp: 10.0.0.1, expect: dropped, repeat: true } }"
            .to_owned(),
        "  - { name: a, tamper: 'true' }".to_owned(),
        "  - { name: a, run: { from: guest, sh: ls /secret, prints: '' } }".to_owned(),
        "  - { name: a, host_file: { path: tree/../../x, expect: absent } }".to_owned(),
        format!("{mint}  - {{ name: m, verify: [] }}"),
        format!(
            "{mint}  - {{ name: a, call: {{ as: worker, token: tokn, tool: db, op: read, returns: [] }} }}"
        ),
        format!(
            "{mint}  - {{ name: a, mint: {{ as: worker, tool: db, op: read, expect: {{ refused: no-grant }} }} }}"
        ),
        format!("{mint}sabotage:\n  - {{ name: s, breaks: n }}"),
        "  - { name: a, apply: { expect: { error: '' } } }".to_owned(),
        "  - { name: a, apply: { expect: unchanged, finds: [guard] } }".to_owned(),
    ];
    let errors = mistakes.map(|steps| {
        read(&format!("{HEAD}{steps}\n"))
            .expect_err(&steps)
            .to_string()
    });
    insta::with_settings!({snapshot_path => "../../../golden/scenarios", prepend_module_to_snapshot => false, omit_expression => true}, {
        insta::assert_snapshot!("mistakes", errors.join("\n"));
    });
}

#[test]
fn a_file_loads_with_crlf_a_bom_or_utf16() {
    let text =
        format!("{HEAD}  - name: a\n    probe: {{ from: Guest, tcp: Admin, expect: DROPPED }}\n");
    let utf16: Vec<u8> = format!("\u{feff}{text}")
        .encode_utf16()
        .flat_map(u16::to_le_bytes)
        .collect();
    for bytes in [
        text.replace('\n', "\r\n").into_bytes(),
        format!("\u{feff}{text}").into_bytes(),
        utf16,
    ] {
        let dir = tempfile::tempdir().unwrap();
        fs::write(dir.path().join("Mine.YML"), bytes).unwrap();
        let mine = load(&[dir.path().to_owned()])
            .unwrap()
            .into_iter()
            .find(|scenario| !scenario.built_in)
            .unwrap();
        assert_eq!(mine.steps[0].line, Some(5));
    }
}

#[test]
fn a_selection_of_nothing_is_an_error() {
    let scenarios = load(&[]).unwrap();
    let refusal = |only: &str, posture| {
        Selection {
            only: vec![only.to_owned()],
            posture,
            ..Selection::default()
        }
        .apply(&scenarios)
        .unwrap_err()
        .to_string()
    };
    assert!(refusal("tree-onyl", None).contains("did you mean `tree-only`?"));
    assert!(refusal("closed-rebringup", Some(Posture::Open)).contains("leave out --posture"));
}
