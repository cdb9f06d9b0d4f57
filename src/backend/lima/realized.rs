//! Lima merges global files into every machine's config. This holds the result against Lever's intent.

use serde_json::{Value, json};

use super::template::{MOUNT_TYPE, VM_TYPE};
use crate::backend::Machine;
use crate::text::clip;

const MUST_BE_EMPTY: [&str; 8] =
    ["networks", "copyToHost", "env", "provision", "probes", "additionalDisks", "dns", "hostResolver.hosts"];
const MUST_BE_FALSE: [&str; 6] = [
    "ssh.forwardAgent",
    "ssh.forwardX11",
    "ssh.forwardX11Trusted",
    "propagateProxyEnv",
    "containerd.user",
    "containerd.system",
];

/// A line for each field that is wider than intended. A field that should be there and is not counts too.
pub fn widenings(config: &Value, machine: &Machine) -> Vec<String> {
    let field = |name: &str| name.split('.').fold(config, |value, key| &value[key]);
    let is_empty = |value: &Value| [json!(null), json!([]), json!({}), json!("")].contains(value);
    let is_off = |name| is_empty(field(name)) || field(name) == "none";
    let only =
        |name| field(name).as_array().filter(|list| list.len() == 1).map_or(&Value::Null, |list| &list[0]);
    let (mount, forward) = (only("mounts"), only("portForwards"));
    let ignores_all = forward["ignore"] == true
        && forward["guestIP"] == "0.0.0.0"
        && forward["guestIPMustBeZero"] == false
        && forward["proto"] == "any"
        && forward["guestPortRange"] == json!([1, 65535])
        && ["guestSocket", "hostSocket"].iter().all(|key| is_empty(&forward[key]))
        && ["reverse", "static"].iter().all(|key| forward[key] != true);

    let mut checks = vec![
        ("vmType", field("vmType") == VM_TYPE, VM_TYPE),
        ("mountType", field("mountType") == MOUNT_TYPE, MOUNT_TYPE),
        (
            "mounts",
            mount["location"] == json!(machine.tree) && mount["mountPoint"] == "/lever",
            "the tree alone, at /lever",
        ),
        ("portForwards", ignores_all, "one rule, which ignores every port"),
        (
            "nestedVirtualization",
            field("nestedVirtualization") != true || machine.resources.nested_virt,
            "false",
        ),
        ("video.display", is_off("video.display"), "none"),
        ("audio.device", is_off("audio.device"), "none"),
    ];
    checks.extend(MUST_BE_EMPTY.map(|name| (name, is_empty(field(name)), "empty")));
    checks.extend(MUST_BE_FALSE.map(|name| (name, field(name) == false, "false")));
    let wrong = checks.into_iter().filter(|(_, right, _)| !right);
    wrong
        .map(|(name, _, wanted)| format!("{name}: should be {wanted}, and is {}", shown(name, field(name))))
        .collect()
}

/// Scripts and variables may hold the user's secrets.
fn shown(name: &str, value: &Value) -> String {
    match (name, value) {
        ("env" | "provision" | "probes", _) => "not".to_owned(),
        ("mounts", Value::Array(mounts)) => {
            clip(&json!(Vec::from_iter(mounts.iter().map(|mount| &mount["location"]))).to_string(), 300)
        }
        _ => clip(&value.to_string(), 300),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn intended() -> (Value, Machine) {
        let machine = Machine::nowhere();
        let mut config = super::super::template::render(&machine, None);
        config["portForwards"][0]["guestPortRange"] = json!([1, 65535]);
        (config, machine)
    }

    #[test]
    fn the_template_is_accepted_and_an_empty_config_is_not() {
        let (config, machine) = intended();
        assert_eq!(widenings(&config, &machine), [""; 0]);
        assert_eq!(widenings(&Value::Null, &machine).len(), 10);
    }

    #[test]
    fn each_widening_is_named() {
        let (mount, rule) = (intended().0["mounts"][0].clone(), intended().0["portForwards"][0].clone());
        let rule_with = |key: &str, value: Value| {
            let mut rule = rule.clone();
            rule[key] = value;
            json!([rule])
        };
        let mut cases = vec![
            ("mounts", json!([mount, {"location": "/home", "mountPoint": "/home"}])),
            ("mounts", json!([{"location": "/home", "mountPoint": "/lever"}])),
            ("mountType", json!("reverse-sshfs")),
            ("portForwards", json!([rule, {"guestPort": 80, "static": true}])),
            ("portForwards", rule_with("guestIPMustBeZero", true.into())),
            ("portForwards", rule_with("proto", "tcp".into())),
            ("portForwards", rule_with("guestPortRange", json!([1, 1024]))),
            ("portForwards", rule_with("reverse", true.into())),
            ("portForwards", rule_with("guestSocket", "/run/s".into())),
            ("nestedVirtualization", json!(true)),
            ("video.display", json!("vnc")),
            ("audio.device", json!("default")),
        ];
        cases.extend(MUST_BE_EMPTY.map(|name| (name, json!([{"script": "secret"}]))));
        cases.extend(MUST_BE_FALSE.map(|name| (name, json!(true))));
        for (name, value) in cases {
            let (mut config, machine) = intended();
            *name.split('.').fold(&mut config, |value, key| &mut value[key]) = value;
            let found = widenings(&config, &machine);
            assert!(
                matches!(&found[..], [one] if one.starts_with(&format!("{name}: "))),
                "{name}: {found:?}"
            );
        }
    }
}
