//! Tests of how result files are read, and how bad files are reported.

use std::fs;

use crate::support::*;

#[test]
fn a_bad_file_is_named_with_its_fault() {
    let user = User::new();
    let good = run(1, &[case("a", "pass")]);
    let cases = [
        (user.file(""), "truncated"),
        (user.file(&good.to_string()[..150]), "truncated"),
        (user.file("<testsuites/>"), "not a Lever result"),
        (user.file("[1, 2, 3]"), "not a Lever result"),
        (
            user.file(r#"{"name": "package", "schema": "x"}"#),
            "not a Lever result",
        ),
        (
            user.file(with(good.clone(), "schema", 0)),
            "not a Lever result",
        ),
        (user.file(with(good.clone(), "schema", 2)), "upgrade Lever"),
        (
            user.file(r#"{"schema": 7, "results": "reshaped"}"#),
            "result schema 7",
        ),
        (user.file(run(1, &[case("a", "\x1b[2Jfine")])), "damaged"),
        (user.file("") + ".absent", "cannot read"),
        (oversized(&user), "64 MiB"),
    ];
    let good = user.file(good);
    for (path, fault) in &cases {
        for args in [&[good.as_str(), path][..], &["diff", &good, path]] {
            let output = user.matrix(args);
            assert_eq!((output.code, output.stdout.as_str()), (2, ""), "{fault}");
            assert!(
                output.stderr.contains(path) && output.stderr.contains(fault),
                "{}",
                output.stderr
            );
            assert!(!output.stderr.contains('\x1b'));
        }
    }
}

#[test]
fn a_damaged_file_in_the_history_is_reported_beside_the_rest() {
    let user = User::new();
    user.add_to_history(run(1, &[case("a", "pass")]));
    let damaged = user.add_to_history("{\"schema\": 1, ");
    assert_eq!(user.columns(&[]).len(), 1);
    assert!(
        user.matrix(&["--format", "json"]).json()["warnings"][0]
            .as_str()
            .unwrap()
            .contains(&damaged)
    );
    for format in ["table", "junit", "markdown", "html"] {
        assert!(
            user.matrix(&["--format", format])
                .stdout
                .contains("may hold a failure"),
            "{format}"
        );
    }
}

#[test]
fn a_directory_is_read_as_its_result_json() {
    let dir = tempfile::tempdir().unwrap();
    fs::copy(fixture("before-upgrade"), dir.path().join("result.json")).unwrap();
    assert_eq!(
        User::new().columns(&[dir.path().to_str().unwrap()]).len(),
        1
    );
}

fn oversized(user: &User) -> String {
    let path = user.file("");
    fs::File::create(&path).unwrap().set_len(65 << 20).unwrap();
    path
}
