//! Tests that the manual's examples load and that the published schema is current.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::fixture::{KEY, empty};

#[test]
fn every_example_of_a_config_loads() {
    let pages = fs::read_dir(repository().join("docs"))
        .unwrap()
        .map(|entry| entry.unwrap().path());
    let pages = pages.chain([repository().join("README.md")]);
    let mut examples = 0;
    for page in
        pages.filter(|page| page.extension().is_some_and(|end| end == "md") && page.exists())
    {
        for example in yaml_blocks(&page)
            .iter()
            .filter(|block| block.lines().any(|line| line.starts_with("backend:")))
        {
            let mut instance = empty("example").config(example);
            for tree in values_of(example, "tree") {
                instance = instance.dir(tree);
            }
            for key in [
                "prompt_file",
                "credential_file",
                "api_key_file",
                "image_tar",
            ] {
                for path in values_of(example, key) {
                    assert!(
                        !path.starts_with('/'),
                        "{}: write {path} under ~/ or as a relative path",
                        page.display()
                    );
                    instance = instance.file(&path.replace("~/", "../"), KEY);
                }
            }
            instance
                .lever(&["config", "check"])
                .assert()
                .append_context("page", page.display().to_string())
                .success();
            examples += 1;
        }
    }
    assert!(examples >= 2);
}

#[test]
fn the_published_schema_is_current() {
    let printed = empty("a").lever(&["config", "schema"]).assert().success();
    let published = fs::read(repository().join("docs/lever.schema.json")).unwrap();
    assert!(
        printed.get_output().stdout == published,
        "run `lever config schema > docs/lever.schema.json`"
    );
}

#[test]
fn the_manual_and_the_effective_config_have_every_key() {
    let schema: Value =
        serde_json::from_slice(&fs::read(repository().join("docs/lever.schema.json")).unwrap())
            .unwrap();
    let manual = fs::read_to_string(repository().join("docs/config.md")).unwrap();
    let instance =
        crate::fixture::shop().edit("manager:", "manager:\n  obtain: [{ tool: db, op: read }]");
    let instance = instance.edit(
        "obtain: []",
        "obtain: [{ tool: db, op: read }], delegate: [{ tool: db, op: read, to: [manager] }]",
    );
    let effective = instance.effective();
    let mut pending = vec![(&schema, &effective)];
    while let Some((schema, value)) = pending.pop() {
        let (schema, value) = schema
            .get("items")
            .map_or((schema, value), |items| (items, &value[0]));
        for (key, child) in schema["properties"].as_object().into_iter().flatten() {
            assert!(
                manual.contains(&format!("{key}`")),
                "docs/config.md lacks `{key}`"
            );
            pending.push((
                child,
                value
                    .get(key)
                    .unwrap_or_else(|| panic!("the effective config lacks `{key}`")),
            ));
        }
    }
}

fn repository() -> PathBuf {
    env!("CARGO_MANIFEST_DIR").into()
}

fn yaml_blocks(page: &Path) -> Vec<String> {
    let text = fs::read_to_string(page).unwrap();
    text.split("```yaml\n")
        .skip(1)
        .map(|rest| rest.split("```").next().unwrap().to_owned())
        .collect()
}

fn values_of<'a>(example: &'a str, key: &str) -> Vec<&'a str> {
    let key = format!("{key}: ");
    let code = example.lines().map(|line| line.split('#').next().unwrap());
    let values = code.filter_map(|line| line.split_once(&key)?.1.split([',', '}']).next());
    values
        .map(|value| value.trim().trim_matches(['"', '\'']))
        .collect()
}
