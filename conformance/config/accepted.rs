//! Tests of valid configs and their effective values.

use serde_json::json;

use crate::fixture::{Instance, KEY, SHOP, empty, shop, shop_in, snapshot};

macro_rules! same_as_the_clean_file {
    ($($name:ident: $instance:expr;)+) => {$(
        #[test]
        fn $name() {
            assert_eq!($instance.effective(), shop().effective());
        }
    )+};
}

same_as_the_clean_file! {
    byte_order_mark: shop().config(format!("\u{feff}{SHOP}"));
    crlf: shop().config(SHOP.replace('\n', "\r\n"));
    bare_cr: shop().config(SHOP.replace('\n', "\r"));
    utf16_little_endian: shop().config(utf16(&format!("\u{feff}{}", SHOP.replace('\n', "\r\n")), u16::to_le_bytes));
    utf16_big_endian: shop().config(utf16(&format!("\u{feff}{SHOP}"), u16::to_be_bytes));
    utf16_big_endian_without_a_mark: shop().config(utf16(SHOP, u16::to_be_bytes));
    utf16_without_a_mark: shop().config(utf16(SHOP, u16::to_le_bytes));
    leading_document_marker: shop().config(format!("# shop\n---\n{SHOP}"));
    trailing_document_marker: shop().config(format!("{SHOP}---\n# nothing more\n"));
    anchors_and_aliases: shop().edit("to: [worker]", "to: [&w worker]").edit("name: worker", "name: *w");
    merge_key: shop().edit("name: notes, external: true", "<<: { name: other, external: true }, name: notes");
    words_in_any_case: shop().edit("closed", "Closed").edit("lima", "LIMA").edit("api-key", "API-Key").edit("coarse", "Coarse");
    tree_with_dot_and_slash: shop().edit("tree: workspace", "tree: ./workspace/");
    tree_linked_within_the_instance: shop().link("current", "workspace").edit("tree: workspace", "tree: current");
    quoted_numbers_and_booleans: shop().edit("5432", "\"5432\"").edit("cpus: 2", "cpus: '2'").edit("true", "\"true\"");
    repeated_port: shop().edit("5432", "5432, 5432");
    no_cap_on_workers: shop().edit("grant_ttl: 24h", "max_running_workers: 0");
    days: shop().edit("24h", "1d");
    sizes_in_other_units: shop().edit("cpus: 2", "memory: 2048 MB\ndisk: 24g");
    tool_backend_as_a_url: shop().edit("127.0.0.1:3300", "http://127.0.0.1:3300");
    read_only_key_file: shop().mode("../key", 0o400);
    key_file_with_a_line_break: shop().file("../key", format!("{KEY}\n"));
    spaces_and_accents_in_the_path: shop_in("mon café à thé");
    scion_of_the_go_lever: shop().edit("cpus: 2", "cpus: 2\nscion: { version: abc, source: [a, b] }");
    its_own_effective_form: shop().config(shop().effective().to_string());
}

#[test]
fn the_effective_config_has_every_default_and_no_secret() {
    let effective = serde_json::to_string_pretty(&shop().effective()).unwrap();
    assert!(!effective.contains(KEY));
    snapshot("effective", &effective);
}

#[test]
fn three_keys_are_enough_and_blank_sections_are_empty() {
    let least = "name: a\nbackend: qemu\ntree: t\n";
    let effective = empty("a").dir("t").config(least).effective();
    let blanks = empty("a").dir("t").config(format!(
        "{least}manager:\nworkers:\nbroker:\n  tools:\nsecurity:\n"
    ));
    assert_eq!(blanks.effective(), effective);
    assert_eq!(
        [&effective["egress"], &effective["workers"]],
        [&json!("open"), &json!([])]
    );
}

#[test]
fn a_directory_name_may_start_with_two_dots() {
    assert_eq!(
        shop().edit("workers/worker", "..cache").effective()["workers"][0]["dir"],
        "..cache"
    );
}

#[test]
fn directories_that_share_only_a_prefix_do_not_overlap() {
    let instance = shop().edit(
        "workers:\n",
        "workers:\n  - { name: b, dir: workers/worker2 }\n",
    );
    let instance = instance
        .file("workspace2/prompt.md", "")
        .edit("prompt.md", "workspace2/prompt.md");
    assert_eq!(
        instance.effective()["manager"]["prompt_file"],
        "workspace2/prompt.md"
    );
}

#[test]
fn values_keep_their_spelling() {
    let effective = shop().edit("[A, B]", "[007, 1.10, no, 0x1F]").effective();
    assert_eq!(
        effective["broker"]["tools"][0]["allowed_values"]["table"],
        json!(["007", "1.10", "no", "0x1F"])
    );
}

#[test]
fn a_worker_without_an_image_runs_what_the_manager_runs() {
    let instance = shop().file("agent.tar", "").edit(
        "manager:",
        "manager:\n  image_tar: agent.tar\n  command: [agent]",
    );
    let effective = instance
        .edit(
            "workers:\n",
            "workers:\n  - { name: b, dir: b, image: localhost/b }\n",
        )
        .effective();
    let runs = |index: usize| {
        json!(["image", "image_tar", "command"].map(|key| &effective["workers"][index][key]))
    };
    assert_eq!(runs(0), json!(["localhost/b", null, []]));
    assert_eq!(runs(1), json!(["localhost/agent", "agent.tar", ["agent"]]));
}

#[test]
fn a_tool_may_keep_its_data_in_the_tree() {
    let effective = shop()
        .edit(
            "lever-tool-db, -dsn",
            "python3, tool.py, --root, workspace/data, -dsn",
        )
        .effective();
    assert_eq!(
        effective["broker"]["tools"][0]["command"][3],
        "workspace/data"
    );
}

#[test]
fn allow_non_loopback_permits_an_external_tool_on_another_machine() {
    let instance = shop().edit(
        "\"127.0.0.1:3300/mcp\"",
        "\"[2001:db8::1]:3300/mcp\", allow_non_loopback: true",
    );
    assert_eq!(
        instance.effective()["broker"]["tools"][1]["backend"],
        "[2001:db8::1]:3300/mcp"
    );
}

#[test]
fn a_flag_after_the_script_is_not_taken_for_a_python_module() {
    let instance = shop().edit(
        "lever-tool-db",
        "python3, /opt/tool.py, -m, workspace/model.bin",
    );
    assert_eq!(
        instance.effective()["broker"]["tools"][0]["command"][3],
        "workspace/model.bin"
    );
}

#[test]
fn a_pinned_image_satisfies_require_image_digest() {
    let pinned = format!("localhost/agent@sha256:{}", "a".repeat(64));
    let instance = shop()
        .edit("localhost/agent", &pinned)
        .edit("digest: false", "digest: true");
    assert_eq!(instance.effective()["manager"]["image"], pinned);
}

#[test]
fn a_subscription_goes_with_open_egress() {
    let instance = shop()
        .edit("closed", "open")
        .edit("api-key", "subscription")
        .edit("  api_key_file: ~/key\n", "");
    let effective = instance
        .file("token", "fake")
        .edit("manager:", "manager:\n  credential_file: token")
        .effective();
    assert_eq!(effective["workers"][0]["llm_auth"], "subscription");
}

#[test]
fn paths_start_at_the_configs_directory() {
    let instance = shop();
    let valid = format!(
        "{}/lever.yaml is valid: shop on lima, egress closed, 1 worker, 2 tools\n",
        instance.root.display()
    );
    for path in ["../lever.yaml", ".."] {
        let mut check = instance.lever(&["config", "check", path]);
        check
            .current_dir(instance.root.join("workspace"))
            .assert()
            .success()
            .stdout(valid.clone())
            .stderr("");
    }
}

#[test]
fn a_config_in_a_parent_directory_is_not_found() {
    let instance = shop();
    instance
        .lever(&["config", "check"])
        .current_dir(instance.root.join("workspace"))
        .assert()
        .code(2);
}

#[test]
fn settings_that_will_not_work_get_a_note() {
    let instance = shop()
        .edit("  api_key_file: ~/key\n", "")
        .edit("  image: localhost/agent\n", "")
        .edit("policy", "polcy");
    let checked = instance.lever(&["config", "check"]).assert().success();
    snapshot(
        "notes",
        &String::from_utf8_lossy(&checked.get_output().stderr),
    );
}

#[test]
fn a_restriction_that_may_have_no_effect_gets_a_warning() {
    let undeclared = || shop().edit(", caveat_param: { table: table, filter: filter }", "");
    let cases = [
        (
            undeclared().edit("table: [A, B]", "tabel: [A]"),
            ":23: broker.tools[0].allowed_values.tabel:",
        ),
        (
            shop().edit("table: [A, B]", "relation: [A]"),
            ":23: broker.tools[0].allowed_values.relation:",
        ),
        (
            shop().edit("[localhost]", "[]"),
            ":25: security.allowed_image_registries:",
        ),
        (
            shop().edit("[localhost]", ""),
            ":25: security.allowed_image_registries:",
        ),
    ];
    for (instance, place) in cases {
        let stderr = remarks(&instance);
        assert!(
            stderr.starts_with(&format!("warning: lever.yaml{place}"))
                && stderr.lines().count() == 1,
            "{stderr}"
        );
    }
    assert_eq!(
        remarks(&shop().edit("allowed_image_registries: [localhost], ", "")),
        ""
    );
}

#[test]
fn scion_is_noted_as_having_no_effect() {
    let stderr = remarks(&shop().edit("cpus: 2", "scion: { version: abc }"));
    assert!(
        stderr.starts_with("note: lever.yaml:5: scion:") && stderr.contains("no effect"),
        "{stderr}"
    );
}

#[test]
fn thousands_of_valid_grants_load() {
    let list = |item: &str| {
        String::from_iter((0..3000).map(|number| item.replace('N', &number.to_string())))
    };
    let instance = shop().edit(
        "operations: [",
        &format!("operations: [{}\n        ", list("{ name: opN }, ")),
    );
    let instance = instance.edit(
        "obtain: []",
        &format!("obtain: [{}]", list("{ tool: db, op: opN }, ")),
    );
    assert_eq!(remarks(&instance), "");
}

fn remarks(instance: &Instance) -> String {
    let checked = instance.lever(&["config", "check"]).assert().success();
    String::from_utf8_lossy(&checked.get_output().stderr).into_owned()
}

fn utf16(text: &str, bytes: fn(u16) -> [u8; 2]) -> Vec<u8> {
    text.encode_utf16().flat_map(bytes).collect()
}

#[test]
fn a_copy_and_an_agents_settings_survive_their_effective_form() {
    let settings = "manager:\n  model: opus\n  env: { PORT: 3000 }\n  resources: { cpu: 1.5 }";
    let instance = shop()
        .dir("workspace/.git")
        .edit("cpus: 2", "tree_mode: copy\nhide: ['*.sql', defaults]")
        .edit("manager:", settings);
    let effective = instance.effective();
    let hide = effective["hide"].as_array().unwrap();
    assert_eq!(json!([hide[0], hide.last()]), json!([".env*", "*.sql"]));
    assert_eq!(effective["manager"]["env"], json!({"PORT": "3000"}));
    assert_eq!(effective["manager"]["resources"]["cpu"], "1500m");
    let worker = &effective["workers"][0];
    assert_eq!(json!([worker["model"], worker["env"]]), json!(["opus", {}]));
    assert_eq!(
        instance.config(effective.to_string()).effective(),
        effective
    );
}
