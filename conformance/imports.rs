//! The import rules of `docs/architecture.md`, checked against the source.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

/// Each folder of `src/`, and the other folders that it may import.
const ALLOWED: [(&str, &[&str]); 10] = [
    ("util", &[]),
    ("policy", &["util"]),
    ("protocol", &["policy", "util"]),
    ("guest", &["protocol", "policy", "util"]),
    ("config", &["host", "protocol", "policy", "util"]),
    ("host", &["config", "protocol", "policy", "util"]),
    ("results", &["policy", "util"]),
    ("report", &["results", "policy", "util"]),
    (
        "measure",
        &[
            "host", "guest", "config", "results", "protocol", "policy", "util",
        ],
    ),
    (
        "cli",
        &[
            "measure", "report", "host", "guest", "config", "results", "protocol", "policy", "util",
        ],
    ),
];

/// Modules, types and macros through which code can reach the world outside its arguments.
const IO_NAMES: &str = "fs io env process thread os time nix libc rustix tokio socket2 if_addrs jiff \
                        files progress dirs TcpStream TcpListener UdpSocket ToSocketAddrs \
                        print println eprint eprintln dbg unsafe";

fn src() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("src")
}

fn rust_files(dir: &Path) -> Vec<PathBuf> {
    let mut found = Vec::new();
    for entry in dir.read_dir().unwrap() {
        let path = entry.unwrap().path();
        if path.is_dir() {
            found.extend(rust_files(&path));
        } else if path.extension().is_some_and(|end| end == "rs") {
            found.push(path);
        }
    }
    found
}

/// Identifiers and single punctuation marks, without comment lines.
fn tokens(source: &str) -> Vec<&str> {
    let is_word = |c: char| c.is_alphanumeric() || c == '_';
    let mut found = Vec::new();
    for line in source
        .lines()
        .filter(|line| !line.trim_start().starts_with("//"))
    {
        for piece in line.split_inclusive(|c| !is_word(c)) {
            let (word, mark) = piece.split_at(piece.trim_end_matches(|c| !is_word(c)).len());
            found.extend(
                [word, mark]
                    .into_iter()
                    .filter(|token| !token.trim().is_empty()),
            );
        }
    }
    found
}

/// The names that a module `depth` levels below the crate's root takes from that root.
fn imports(source: &str, depth: usize) -> BTreeSet<String> {
    let tokens = tokens(source);
    let up_to_root = ["super", ":", ":"].repeat(depth);
    let mut found = BTreeSet::new();
    for start in 0..tokens.len() {
        let rest = &tokens[start..];
        let Some(path) = rest
            .strip_prefix(&["crate", ":", ":"])
            .or(rest.strip_prefix(&up_to_root[..]))
        else {
            continue;
        };
        if path[0] != "{" {
            found.insert(path[0].to_owned());
            continue;
        }
        let mut nesting = 0;
        for pair in path.windows(2) {
            nesting += i32::from(pair[0] == "{") - i32::from(pair[0] == "}");
            if nesting == 0 {
                break;
            }
            if nesting == 1 && ["{", ","].contains(&pair[0]) {
                found.insert(pair[1].to_owned());
            }
        }
    }
    found.retain(|name| ALLOWED.iter().any(|(folder, _)| folder == name));
    found
}

#[test]
fn each_folder_imports_only_what_it_may() {
    let mut faults = Vec::new();
    for (folder, allowed) in ALLOWED {
        for file in rust_files(&src().join(folder)) {
            let relative = file.strip_prefix(src()).unwrap();
            let depth = relative.iter().count() - usize::from(relative.ends_with("mod.rs"));
            for name in imports(&fs::read_to_string(&file).unwrap(), depth) {
                if name != folder && !allowed.contains(&name.as_str()) {
                    faults.push(format!("{} imports {name}", relative.display()));
                }
            }
        }
    }
    assert_eq!(faults, [""; 0]);
}

#[test]
fn every_folder_has_a_rule() {
    let names = src()
        .read_dir()
        .unwrap()
        .map(|entry| entry.unwrap().file_name().into_string().unwrap());
    let with_rules = ALLOWED
        .map(|(folder, _)| folder)
        .into_iter()
        .chain(["bin", "lib.rs"]);
    let names = BTreeSet::from_iter(names.filter(|name| !name.starts_with('.')));
    assert_eq!(names, BTreeSet::from_iter(with_rules.map(str::to_owned)));
}

#[test]
fn policy_does_no_io() {
    let is_test = |file: &PathBuf| file.to_str().unwrap().ends_with("tests.rs");
    for file in rust_files(&src().join("policy"))
        .into_iter()
        .filter(|file| !is_test(file))
    {
        let source = fs::read_to_string(&file).unwrap();
        let mut found = tokens(&source);
        found.retain(|token| IO_NAMES.split_whitespace().any(|name| name == *token));
        assert_eq!(found, [""; 0], "{}", file.display());
    }
}

#[test]
fn an_import_is_found_however_it_is_written() {
    let found = |source| Vec::from_iter(imports(source, 2));
    assert_eq!(found("use crate::measure::Lab;"), ["measure"]);
    assert_eq!(found("let lab = crate::measure::lab();"), ["measure"]);
    assert_eq!(
        found("use crate::{\n host::{guest, a},\n measure,\n};"),
        ["host", "measure"]
    );
    assert_eq!(found("use super::super::guest;"), ["guest"]);
    assert_eq!(found("use super::guest;\n// crate::measure"), [""; 0]);
}
