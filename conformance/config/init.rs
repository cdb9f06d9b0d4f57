//! Tests of `lever init` and `lever completions`.

use std::os::unix::fs::MetadataExt;

use crate::fixture::{KEY, empty, shop};

#[test]
fn a_new_instance_is_valid_and_named_after_its_directory() {
    for (dir, name) in [
        ("My Shop_2", "my-shop-2"),
        ("null", "null"),
        ("007", "007"),
        ("店", "default"),
    ] {
        let instance = empty(dir);
        instance.lever(&["init"]).assert().success();
        assert_eq!(instance.effective()["name"], name);
        assert_eq!(instance.read(".gitignore"), ".lever-state/\n");
    }
}

#[test]
fn the_directory_name_and_backend_can_be_chosen() {
    let instance = empty("a");
    instance
        .lever(&["init", "b/c", "--name", "shop", "--backend", "lima"])
        .assert()
        .success();
    assert!(
        instance
            .read("b/c/lever.yaml")
            .contains("\nname: shop\nbackend: lima\n")
    );
    assert!(instance.root.join("b/c/workspace").is_dir());
}

#[test]
fn the_lines_that_are_commented_out_work() {
    let instance = empty("a").file("../.secrets/anthropic-key", KEY);
    instance.lever(&["init"]).assert().success();
    let text = instance.read("lever.yaml");
    let is_prose = |line: &str| line.trim_start().starts_with("# ") && !line.contains("#  ");
    let enabled: Vec<String> = text
        .lines()
        .filter(|line| !is_prose(line))
        .map(|line| {
            if line.trim_start().starts_with('#') {
                line.replacen('#', "", 1)
            } else {
                line.to_owned()
            }
        })
        .collect();
    let effective = instance.config(enabled.join("\n")).effective();
    assert_eq!(effective["broker"]["tools"][0]["name"], "db");
    assert_eq!(
        effective["manager"]["delegate"][0]["to"][0],
        effective["workers"][0]["name"]
    );
}

#[test]
fn nothing_is_overwritten() {
    let instance = shop();
    let before = instance.read("lever.yaml");
    assert!(instance.refusal(&["init"]).contains("exists already"));
    assert_eq!(instance.read("lever.yaml"), before);

    let instance = empty("a")
        .file("prompt.md", "Mine.")
        .file(".gitignore", "target")
        .file("workspace/a", "Mine.");
    let owner = || instance.root.join("workspace").metadata().unwrap().uid();
    let before = owner();
    instance.lever(&["init"]).assert().success();
    assert_eq!(
        [instance.read("prompt.md"), instance.read("workspace/a")],
        ["Mine.", "Mine."]
    );
    assert_eq!(instance.read(".gitignore"), "target\n.lever-state/\n");
    assert_eq!(owner(), before);
}

#[test]
fn a_bad_name_leaves_nothing_behind() {
    let instance = empty("a");
    assert!(
        instance
            .refusal(&["init", "--name", "A: b"])
            .contains("--name")
    );
    assert_eq!(instance.root.read_dir().unwrap().count(), 0);
}

#[test]
fn the_tree_never_belongs_to_root() {
    let me = nix::unistd::geteuid();
    for (sudo, owner_under_root) in [("1234", 1234), ("0", 1000), ("", 1000)] {
        let instance = empty("a");
        instance
            .lever(&["init"])
            .env("SUDO_UID", sudo)
            .env("SUDO_GID", sudo)
            .assert()
            .success();
        let owner = instance.root.join("workspace").metadata().unwrap().uid();
        assert_eq!(
            owner,
            if me.is_root() {
                owner_under_root
            } else {
                me.as_raw()
            }
        );
    }
}

#[test]
fn completions_know_the_commands() {
    for shell in ["bash", "zsh", "fish"] {
        let printed = empty("a").lever(&["completions", shell]).assert().success();
        assert!(
            String::from_utf8_lossy(&printed.get_output().stdout).contains("schema"),
            "{shell}"
        );
    }
}
