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
    let quick = Selection {
        quick: true,
        ..Selection::default()
    };
    let gate: BTreeSet<_> = quick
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

/// Loads one scenario of the user's own with `loader`, and returns it or the error's text.
fn load_own(
    loader: fn(&[std::path::PathBuf]) -> anyhow::Result<Vec<Scenario>>,
    text: &str,
) -> Result<Scenario, String> {
    let dir = tempfile::tempdir().unwrap();
    fs::write(dir.path().join("mine.yaml"), text).unwrap();
    let scenarios = loader(&[dir.path().to_owned()]).map_err(|error| error.to_string())?;
    Ok(scenarios
        .into_iter()
        .find(|scenario| !scenario.built_in)
        .unwrap())
}

#[test]
fn a_live_jail_refuses_each_step_that_could_change_it() {
    let first =
        format!("{HEAD}  - {{ name: a, read: {{ as: shop, path: '**/.env', expect: denied }} }}\n");
    for (step, fix) in [
        ("run: { from: guest, sh: 'true' }", "`read`"),
        ("run: { from: root, sh: 'true' }", "`read`"),
        ("tamper: 'true'", "lab_only"),
        ("plant: { path: tree/x, text: x }", "lab_only"),
        ("start: { agents: worker }", "lab_only"),
        ("machine: destroy", "lab_only"),
        ("broker: bump-epoch", "lab_only"),
        ("apply: { expect: unchanged }", "lab_only"),
        ("host: stopped", "lab_only"),
        (
            "probe: { from: guest, tcp: 10.0.0.0/8, expect: dropped }",
            "host-lan",
        ),
        (
            "probe: { from: guest, udp: resolver, expect: dropped }",
            "host-lan",
        ),
        (
            "probe: { from: container, tcp: admin, expect: dropped }",
            "from: guest",
        ),
    ] {
        let text = format!("{first}  - {{ name: b, {step} }}\n");
        load_own(load, &text).unwrap();
        let error = load_own(load_for_live_jail, &text).unwrap_err();
        assert!(
            error.contains("mine.yaml:6") && error.contains(fix),
            "{error}"
        );
    }
    let error = load_own(load_for_live_jail, &format!("{first}cleanup: 'true'\n")).unwrap_err();
    assert!(error.contains("mine.yaml:6"), "{error}");
}

#[test]
fn a_live_jail_leaves_out_what_prepares_the_lab_but_never_a_check() {
    let text = format!(
        "{HEAD}  - {{ name: a, lab_only: true, tamper: 'true' }}\n  - {{ name: b, verify: [] }}\n"
    );
    assert_eq!(load_own(load, &text).unwrap().steps.len(), 2);
    let live = load_own(load_for_live_jail, &text).unwrap();
    assert_eq!(
        Vec::from_iter(live.steps.iter().map(|step| &*step.name)),
        ["b"]
    );
    let error = load_own(load, &text.replace("verify:", "lab_only: true, verify:")).unwrap_err();
    assert!(error.contains("a check cannot be `lab_only`"), "{error}");
}

#[test]
fn a_guarantee_is_the_users_own_unless_it_is_a_near_miss() {
    let named = |name| {
        let head = HEAD.replace("lan-unreachable", name);
        load_own(load, &format!("{head}  - {{ name: a, verify: [] }}\n"))
    };
    assert!(named("no-secrets").unwrap().guarantee.is_own());
    assert_eq!(named("Lifecycle").unwrap().guarantee, Guarantee::Lifecycle);
    let error = named("lan-unreachabel").unwrap_err();
    assert!(
        error.contains("mine.yaml:2") && error.contains("mean `lan-unreachable`?"),
        "{error}"
    );
}

#[test]
fn a_range_is_probed_at_both_ends_and_in_the_middle() {
    let probed = |range: &str| {
        let address = |target: &Target| match target {
            Target::Decoy(to) => to.to_string(),
            other => panic!("{other:?}"),
        };
        let Targets(targets) = range.to_owned().try_into()?;
        Ok::<_, String>(Vec::from_iter(targets.iter().map(address)).join(" "))
    };
    for (range, expected) in [
        (
            "10.20.0.0/16:443",
            "10.20.0.1:443 10.20.127.255:443 10.20.255.254:443",
        ),
        ("10.0.0.4/31", "10.0.0.4:80 10.0.0.5:80"),
        ("10.0.0.5/32", "10.0.0.5:80"),
        (
            "[fd00::/112]:22",
            "[fd00::1]:22 [fd00::8000]:22 [fd00::ffff]:22",
        ),
    ] {
        assert_eq!(probed(range).unwrap(), expected);
    }
    for (range, hint) in [
        ("10.0.0.5/8", "did you mean 10.0.0.0/8?"),
        ("10.0.0.0/33", "not a range"),
        ("10.0.0.0/8:0", "port 0"),
        ("127.0.0.0/8", "the sender itself"),
        ("::/0", "the sender itself"),
    ] {
        assert!(probed(range).unwrap_err().contains(hint), "{range}");
    }
}

#[test]
fn a_path_keeps_its_case_and_must_be_able_to_match() {
    let with_path = |path| {
        read(&format!(
            "{HEAD}  - {{ name: a, read: {{ as: manager, path: {path}, expect: denied }} }}\n"
        ))
    };
    let Action::Read(step) = &with_path("Keys/*.PEM").unwrap().steps[0].action else {
        panic!("not a `read` step");
    };
    assert_eq!(step.path.0, ["/workspace/Keys/*.PEM"]);
    for path in ["''", "[]", "~/.ssh", "/lever/.env", "'**.env'", "'{a/b,c}'"] {
        assert!(with_path(path).is_err(), "{path}");
    }
}

#[test]
fn a_scenario_that_runs_once_cannot_have_a_step_for_one_posture() {
    let read = |any_posture: bool| {
        let text = format!(
            "{{ id: a, guarantee: lifecycle, title: T, any_posture: {any_posture}, steps: \
             [{{ name: both, verify: [] }}, {{ name: one, postures: [closed], verify: [] }}] }}"
        );
        super::Scenario::read(&crate::config::yaml::Source::new("a.yaml", &text), "a.yaml")
    };
    assert!(read(false).is_ok());
    assert!(read(true).unwrap_err().to_string().contains("any_posture"));
}

#[test]
fn a_user_keeps_an_id_that_a_built_in_scenario_has_too() {
    let dir = tempfile::tempdir().unwrap();
    let text =
        "{ id: audit-log, guarantee: lifecycle, title: T, steps: [{ name: s, verify: [] }] }";
    std::fs::write(dir.path().join("a.yaml"), text).unwrap();
    let scenarios = load(&[dir.path().to_owned()]).unwrap();
    let both = scenarios
        .iter()
        .filter(|scenario| scenario.declared_id() == "audit-log");
    assert_eq!(
        BTreeSet::from_iter(both.map(|scenario| (&*scenario.id, scenario.built_in))),
        BTreeSet::from([("audit-log", false), ("built-in-audit-log", true)])
    );

    std::fs::write(dir.path().join("b.yaml"), text).unwrap();
    let error = load(&[dir.path().to_owned()]).unwrap_err();
    assert!(error.to_string().contains("a.yaml has that id too"));
}
