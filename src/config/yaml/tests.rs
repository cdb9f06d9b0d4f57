//! Tests of the YAML parser.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::*;

#[derive(Debug, PartialEq, Deserialize, Serialize)]
struct Plan {
    id: String,
    #[serde(default)]
    steps: Vec<Step>,
    #[serde(default)]
    labels: BTreeMap<String, String>,
}

#[derive(Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
enum Step {
    Reboot,
    Wait(u32),
    Probe { port: u16, quiet: Option<bool> },
}

fn plan(text: &str) -> Result<Plan, String> {
    Source::new("plan.yaml", text)
        .parse()
        .map_err(|error| error.to_string())
}

#[test]
fn scalars_are_read_as_the_field_asks() {
    let read = plan(
        "id: 1.10\nlabels: { 7: 0x1F, b: TRUE }\nsteps: [Reboot, wait: '3', probe: { port: 1, quiet: yes }]",
    );
    let expected = Plan {
        id: "1.10".into(),
        steps: vec![
            Step::Reboot,
            Step::Wait(3),
            Step::Probe {
                port: 1,
                quiet: Some(true),
            },
        ],
        labels: [("7".into(), "0x1F".into()), ("b".into(), "TRUE".into())].into(),
    };
    assert_eq!(read.as_ref(), Ok(&expected));
    assert_eq!(plan(&to_string(&expected).unwrap()), Ok(expected));
}

#[test]
fn every_fault_is_reported_once_with_its_line() {
    let text = "id: a\nsteps:\n  - rebot\n  - probe:\n      port: 70000\n      queit: true\n  - probe: {}\nlabels: [x]\n";
    let expected = "plan.yaml has 5 problems
plan.yaml:3: steps[0]: `rebot` is not known; did you mean `reboot`?
plan.yaml:5: steps[1].probe.port: found 70000; write a whole number from 0 to 65535
plan.yaml:6: steps[1].probe.queit: unknown key; did you mean `quiet`?
plan.yaml:7: steps[2].probe: the key `port` is missing; add it
plan.yaml:8: labels: found a list; write a map of `key: value`";
    assert_eq!(plan(text), Err(expected.into()));
}

#[test]
fn a_key_repeated_in_a_plain_map_is_refused() {
    let expected = "plan.yaml:4: labels.a: this key is repeated (also on line 3); keep one of them";
    assert_eq!(
        plan("id: a\nlabels:\n  a: 1\n  'a': 2\n"),
        Err(expected.into())
    );
}

#[test]
fn own_keys_win_over_merged_ones_and_earlier_merges_over_later() {
    let labels = plan("id: a\nlabels: { <<: [{ a: 1, b: 1 }, { b: 2, c: 2 }], a: 0 }")
        .unwrap()
        .labels;
    assert_eq!(labels.into_values().collect::<Vec<_>>(), ["0", "1", "2"]);
}

#[test]
fn an_anchor_is_defined_once_but_text_may_look_like_one() {
    let twice = plan("id: &a one\nlabels: { x: &a two, y: &b three, z: *a }");
    assert_eq!(
        twice,
        Err("plan.yaml:2: the anchor `&a` is also on line 1; rename one of them".into())
    );
    let lookalike = plan("id: &a one # &a\nlabels: { x: 'so &a', y: so &a, z: *a }").unwrap();
    assert_eq!(lookalike.labels["z"], "one");
}

#[test]
fn lines_are_found_in_block_and_flow_style() {
    let source = Source::new(
        "f",
        "# c\r\nsteps:\r\n  - a: 1\r\n    b: [1,\r\n      2]\r\n  - { c: 3,\r\n      d: }\r\n",
    );
    let line = |path: &str| source.line_of(&path.split('.').collect::<Vec<_>>());
    let paths = [
        "steps",
        "steps.0",
        "steps.0.b",
        "steps.0.b.1",
        "steps.1.d",
        "steps.1.absent",
        "absent",
    ];
    assert_eq!(
        paths.map(line),
        [Some(2), Some(3), Some(4), Some(5), Some(7), Some(6), None]
    );
}

#[test]
fn no_mutation_panics_or_fails_without_a_message() {
    let clean = "id: &i a\nsteps:\n  - reboot\n  - probe: { port: 1 }\nlabels: { <<: { a: *i }, b: \"é\" }\n";
    let pieces = [
        "\n", " ", ": ", "- ", "[", "]", "{", "}", "&i ", "*i", "!", "---\n", "? ", "|", "'", "~",
        "<<", "#",
    ];
    let mut random = fastrand::Rng::with_seed(1);
    let mut accepted = 0;
    for _ in 0..3000 {
        let mut text: Vec<char> = clean.chars().collect();
        for _ in 0..random.usize(1..4) {
            let start = random.usize(..text.len());
            let end = text.len().min(start + random.usize(..4));
            text.splice(start..end, pieces[random.usize(..pieces.len())].chars());
        }
        let text: String = text.into_iter().collect();
        match plan(&text) {
            Ok(_) => accepted += 1,
            Err(message) => assert!(
                message.starts_with("plan.yaml"),
                "{text:?} gave {message:?}"
            ),
        }
    }
    assert!((1..3000).contains(&accepted));
}
