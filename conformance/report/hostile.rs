//! Puts markup, pipes and terminal escapes in every string of a result, and checks that each format
//! shows them as text.

use serde_json::{Value, json};

use crate::support::*;

const HOSTILE: &str = "MARK<script>x</script>]]>\"'&amp;|[a](http://x.invalid)```*b*\n```\n# FORGED\r\
                       \x1b[2J\x07\0\u{7f}\u{9b}\u{202e}\u{2028}\u{ffff}";

#[test]
fn no_format_passes_on_a_control_character_or_a_forged_line() {
    let user = User::new();
    let (old, new) = (
        user.file(hostile("pass", "blocked")),
        user.file(hostile("fail", "reached")),
    );
    let sabotaged = user.file(run(1, &[with(case("a", "pass"), "sabotage", HOSTILE)]));
    let matrices = ["table", "json", "junit", "markdown", "html"]
        .map(|format| user.matrix(&[&new, &sabotaged, "--format", format]));
    let diffs = ["table", "json", "markdown"]
        .map(|format| user.matrix(&["diff", &old, &new, "--format", format]));
    for Output { stdout, .. } in matrices.into_iter().chain(diffs) {
        assert!(stdout.contains("MARK"));
        let acts = |c: char| c != '\n' && c.is_control() || matches!(c, '\u{202e}' | '\u{2028}');
        assert!(!stdout.contains(acts), "{stdout}");
        assert!(!stdout.contains("\n# FORGED"), "{stdout}");
    }
}

#[test]
fn no_output_holds_a_command_for_a_ci_runner() {
    let user = User::new();
    let text = "::error::MARK ##[error]a ###[group]b ##vso[task.complete]c ".repeat(8);
    let with_text = |verdict, alone| {
        let quoted = Value::from(HOSTILE).to_string();
        user.file(
            hostile(verdict, alone)
                .to_string()
                .replace(&quoted, &format!("\"{text}\"")),
        )
    };
    let (old, new) = (with_text("pass", "blocked"), with_text("fail", "reached"));
    let matrices = ["table", "json", "junit", "markdown", "html"]
        .map(|format| user.matrix(&[&new, "--format", format]));
    let diffs = ["table", "json", "markdown"]
        .map(|format| user.matrix(&["diff", &old, &new, "--format", format]));
    assert_eq!(
        matrices[1].json()["columns"][0]["results"][0]["reason"],
        text
    );
    let error = user.matrix(&[&user.file(run(1, &[case("a", &text)]))]);
    for Output { stdout, stderr, .. } in matrices.into_iter().chain(diffs).chain([error]) {
        let printed = stdout + &stderr;
        assert!(printed.contains("MARK"));
        for line in printed.lines() {
            assert!(
                !line.trim_start().starts_with("::")
                    && !line.contains("##[")
                    && !line.contains("##vso["),
                "{line}"
            );
        }
    }
}

#[test]
fn json_keeps_the_text_exactly() {
    let matrix: Value = serde_json::from_str(&shown("json")).unwrap();
    assert_eq!(
        matrix["columns"][0]["results"][0]["evidence"][0]["observed"],
        HOSTILE
    );
}

#[test]
fn html_and_junit_gain_no_element_or_attribute() {
    let escaped = [
        (
            "html",
            "MARK&#60;script&#62;x&#60;/script&#62;]]&#62;&#34;&#39;&#38;amp;|",
        ),
        (
            "junit",
            "MARK&lt;script&gt;x&lt;/script&gt;]]&gt;&quot;&apos;&amp;amp;|",
        ),
    ];
    for (format, markup) in escaped {
        let text = shown(format);
        for raw in ["<script", "</script", "]]>", "\"'", "\u{ffff}"] {
            assert!(!text.contains(raw), "{format} has {raw}");
        }
        assert!(text.contains(markup), "{text}");
        // Control characters must be shown, and not silently dropped.
        let controls = r"FORGED\r\u{1b}[2J\u{7}\u{0}\u{7f}\u{9b}\u{202e}\u{2028}\u{ffff}";
        assert!(text.contains(controls), "{text}");
    }
}

#[test]
fn markdown_gains_no_cell_link_or_element() {
    let text = shown("markdown");
    let mut fence = None;
    for line in text.lines() {
        let ticks = line.trim_start().chars().take_while(|c| *c == '`').count();
        match fence {
            Some(length) if ticks >= length => fence = None,
            Some(_) => {}
            None if ticks >= 3 => fence = Some(ticks),
            None => {
                let live = line
                    .replace("\\\\", "")
                    .replace("\\|", "")
                    .replace("\\[", "")
                    .replace("\\:", "");
                assert!(
                    !["<script", "[a", "://", "*b*"]
                        .iter()
                        .any(|raw| live.contains(raw)),
                    "{line}"
                );
                assert_eq!(
                    live.matches('|').count(),
                    if line.starts_with('|') { 3 } else { 0 },
                    "{line}"
                );
            }
        }
    }
    assert_eq!(fence, None);
}

fn shown(format: &str) -> String {
    let user = User::new();
    user.matrix(&[&user.file(hostile("fail", "reached")), "--format", format])
        .stdout
}

fn hostile(verdict: &str, alone: &str) -> Value {
    let h = HOSTILE;
    json!({
        "schema": 1, "lever_version": h, "started_at": "2026-01-01T00:00:00Z",
        "subject": {"backend": h, "backend_version": h, "accel": h, "sealed": true, "host_os": h, "arch": h, "guest_kernel": h},
        "not_run": [{"scenario": h, "guarantee": "lifecycle", "posture": "closed"}],
        "results": [{
            "scenario": h, "guarantee": "lifecycle", "posture": "open", "verdict": verdict, "reason": h,
            "duration_ms": u64::MAX, "title": h, "file": h, "rerun": h,
            "evidence": [{"step": h, "line": 1, "action": h, "verdict": verdict, "expected": h, "observed": h,
                          "control": h, "rule": h, "backend_alone": alone, "diff": h, "figures": {h: 1}}],
        }],
    })
}
