//! Compares a Lima machine's effective config with Lever's template.
//!
//! Lima merges the user's global files into every machine's config, so every field is checked.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::template;
use crate::host::backend::Machine;
use crate::util::crypto;
use crate::util::text::clip;

/// The file of values that the user has accepted. The path is relative to the home directory, which
/// an instance, its broker and a throwaway jail all share.
const ACCEPTED_FILE: &str = ".config/lever/lima-accepted";

/// Fields that cannot weaken the jail: sizes, versions, and the options of disabled features.
const ANY_VALUE: [&str; 21] = [
    "base",
    "containerd.archives",
    "cpuType",
    "cpus",
    "disk",
    "firmware.legacyBIOS",
    "memory",
    "message",
    "minimumLimaVersion",
    "mountTypesUnsupported",
    "mounts[0].9p.msize",
    "mounts[0].sshfs",
    "mounts[0].virtiofs.queueSize",
    "param.internal_netplanOptional",
    "ssh.localPort",
    "ssh.overVsock",
    "timezone",
    "video.vnc",
    "vmOpts.qemu.cpuType",
    "vmOpts.qemu.minimumVersion",
    "vmOpts.vz.diskImageFormat",
];

/// Fields that are known to weaken the jail. The user cannot accept a value for them.
const MUST_BE_UNSET: [&str; 15] = [
    "additionalDisks",
    "caCerts.certs",
    "caCerts.files",
    "copyToHost",
    "dns",
    "env",
    "hostResolver.hosts",
    "networks",
    "plain",
    "portForwards[0].guestSocket",
    "portForwards[0].hostSocket",
    "portForwards[0].reverse",
    "portForwards[0].static",
    "probes",
    "provision",
];

/// Scripts and variables may hold the user's secrets, so their values are never printed.
const PRIVATE: [&str; 4] = ["env", "param", "probes", "provision"];

/// Returns the permitted values of a field that has a non-empty default in Lima, or more than one
/// safe value.
fn allowed(field: &str) -> Option<Vec<Value>> {
    Some(match field {
        "arch" => vec![json!("x86_64"), json!("aarch64")],
        "audio.device" | "video.display" => vec![json!("none"), json!("")],
        "guestInstallPrefix" => vec![json!("/usr/local")],
        "hostResolver.enabled" | "user.passwordlessSudo" => vec![json!(true)],
        "mounts[0].9p.cache" => vec![json!("none"), json!("mmap")],
        "mounts[0].9p.protocolVersion" => vec![json!("9p2000.L")],
        "mounts[0].9p.securityModel" => vec![json!("none")],
        "os" => vec![json!("Linux")],
        "portForwards[0].guestPortRange" | "portForwards[0].hostPortRange" => {
            vec![json!([1, 65535])]
        }
        "portForwards[0].hostIP" => vec![json!("127.0.0.1")],
        _ => return None,
    })
}

/// Returns a line for each field that differs from Lever's template, and for each unknown field
/// that is set.
pub fn config_drift(config: &Value, machine: &Machine) -> Vec<String> {
    let file = std::env::home_dir().unwrap_or_default().join(ACCEPTED_FILE);
    // An unreadable file accepts nothing. The refusal names the file, so the user can find it.
    let accepted = std::fs::read_to_string(file).unwrap_or_default();
    compare(
        config,
        &template::render(machine, None),
        cfg!(target_os = "macos"),
        &accepted,
    )
}

fn compare(config: &Value, template: &Value, stock_image: bool, accepted: &str) -> Vec<String> {
    let mut comparison = Comparison {
        accepted,
        found: Vec::new(),
    };
    comparison.images(&config["images"], stock_image);
    comparison.field("", config, template);
    comparison.found
}

struct Comparison<'a> {
    /// The text of [`ACCEPTED_FILE`]: a `field: value` line for each unknown field that the user
    /// has reviewed.
    accepted: &'a str,
    found: Vec<String>,
}

impl Comparison<'_> {
    /// Compares one field recursively. `intended` is null if the template does not set the field.
    fn field(&mut self, name: &str, actual: &Value, intended: &Value) {
        if name == "images" || ANY_VALUE.contains(&name) {
            return;
        }
        if let Some(values) = allowed(name) {
            let is_intended = !intended.is_null() && actual == intended;
            if !values.contains(actual) && !is_intended {
                self.differs(name, &values[0].to_string(), actual);
            }
        } else if MUST_BE_UNSET.contains(&name) {
            if !is_unset(actual) {
                self.differs(name, "empty", actual);
            }
        } else if intended.is_object() || (intended.is_null() && actual.is_object()) {
            self.map(name, actual, intended);
        } else if intended.is_array() {
            self.list(name, actual, intended);
        } else if !intended.is_null() {
            // A machine keeps the settings that it was created with. If it lacks nested
            // virtualization that the config now asks for, it exposes less, so that is not drift.
            let narrower = name == "nestedVirtualization" && is_unset(actual);
            if actual != intended && !narrower {
                self.differs(name, &intended.to_string(), actual);
            }
        } else if !is_unset(actual) {
            self.unknown(name, actual);
        }
    }

    fn map(&mut self, name: &str, actual: &Value, intended: &Value) {
        let keys = [actual, intended]
            .into_iter()
            .filter_map(Value::as_object)
            .flat_map(|map| map.keys());
        let dot = if name.is_empty() { "" } else { "." };
        for key in BTreeSet::from_iter(keys) {
            self.field(&format!("{name}{dot}{key}"), &actual[key], &intended[key]);
        }
    }

    fn list(&mut self, name: &str, actual: &Value, intended: &Value) {
        let [items, wanted] =
            [actual, intended].map(|list| list.as_array().map_or(&[][..], Vec::as_slice));
        if items.len() == wanted.len() {
            for (index, (item, wanted)) in items.iter().zip(wanted).enumerate() {
                self.field(&format!("{name}[{index}]"), item, wanted);
            }
            return;
        }
        match name {
            "mounts" if wanted.is_empty() => {
                self.differs(name, "empty, for a private copy", &locations(actual))
            }
            "mounts" => self.differs(name, "the tree alone, at /lever", &locations(actual)),
            "portForwards" => self.differs(name, "one rule, which ignores every port", actual),
            _ => self.differs(name, &intended.to_string(), actual),
        }
    }

    /// Checks the whole list, because Lima puts an override's images before the template's and
    /// boots the first image that fits.
    fn images(&mut self, images: &Value, stock: bool) {
        let list = images.as_array().map_or(&[][..], Vec::as_slice);
        if !stock && list.len() != 1 {
            self.differs("images", "Lever's image alone", &locations(images));
        } else if stock && (list.is_empty() || !list.iter().all(is_debians)) {
            self.differs("images", "Debian's, from debian.org", &locations(images));
        }
    }

    fn differs(&mut self, name: &str, wanted: &str, actual: &Value) {
        let shown = if is_private(name) {
            "not".to_owned()
        } else {
            clip(&actual.to_string(), 300)
        };
        self.found
            .push(format!("{name}: should be {wanted}, and is {shown}"));
    }

    fn unknown(&mut self, name: &str, actual: &Value) {
        let value = actual.to_string();
        let is_printable = !is_private(name) && value.len() <= 300;
        let value = if is_printable {
            value
        } else {
            format!("digest {}", crypto::digest(value.as_bytes()))
        };
        let line = format!("{name}: {value}");
        if !self
            .accepted
            .lines()
            .any(|accepted| accepted.trim() == line)
        {
            self.found.push(format!(
                "{name}: is set, and Lever does not know whether that is safe. Unset it, or upgrade Lever, \
                 or if it is harmless add the line `{line}` to ~/{ACCEPTED_FILE}"
            ));
        }
    }
}

fn is_unset(value: &Value) -> bool {
    [
        json!(null),
        json!(false),
        json!(0),
        json!(""),
        json!([]),
        json!({}),
    ]
    .contains(value)
}

fn is_private(name: &str) -> bool {
    name.split('.')
        .next()
        .is_some_and(|top| PRIVATE.contains(&top))
}

fn is_debians(image: &Value) -> bool {
    let url = image["location"]
        .as_str()
        .and_then(|location| location.parse::<hyper::Uri>().ok());
    let is_official = url.is_some_and(|url| {
        url.scheme_str() == Some("https")
            && url.host().is_some_and(|host| host.ends_with(".debian.org"))
    });
    is_official && image["kernel"].is_null() && image["initrd"].is_null()
}

fn locations(list: &Value) -> Value {
    list.as_array()
        .into_iter()
        .flatten()
        .map(|item| item["location"].clone())
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the effective config that Lima 2.0.3 produces on Linux, and the template.
    fn linux() -> (Value, Value) {
        for_driver(include_str!("fixtures/own-image.json"), "qemu", "9p")
    }

    /// Like [`linux`], but with `base:`, virtiofs, and the fields that Lima's vz driver adds.
    fn mac() -> (Value, Value) {
        let (mut config, template) =
            for_driver(include_str!("fixtures/stock-image.json"), "vz", "virtiofs");
        config["arch"] = json!("aarch64");
        config["ssh"]["overVsock"] = json!(true);
        config["vmOpts"] = json!({"vz": {"diskImageFormat": "raw", "rosetta": {"enabled": false, "binfmt": false}}});
        (config, template)
    }

    fn for_driver(fixture: &str, vm_type: &str, mount_type: &str) -> (Value, Value) {
        let mut config: Value = serde_json::from_str(fixture).unwrap();
        let mut template = template::render(&Machine::placeholder(), None);
        (config["vmType"], template["vmType"], template["mountType"]) =
            (vm_type.into(), vm_type.into(), mount_type.into());
        (config, template)
    }

    fn found_with(name: &str, value: Value, accepted: &str) -> Vec<String> {
        let (mut config, template) = linux();
        let slot = name
            .split('.')
            .fold(&mut config, |value, key| match key.strip_suffix("[0]") {
                Some(list) => &mut value[list][0],
                None => &mut value[key],
            });
        *slot = value;
        compare(&config, &template, false, accepted)
    }

    #[test]
    fn the_merged_template_is_accepted_and_an_empty_config_is_not() {
        for ((config, template), stock) in [(linux(), false), (mac(), true)] {
            assert_eq!(compare(&config, &template, stock, ""), [""; 0]);
            assert!(compare(&Value::Null, &template, stock, "").len() > 10);
        }
        for (name, value) in [
            ("mounts[0].9p.cache", json!("none")),
            ("mounts[0].9p.cache", json!("mmap")),
            ("cpus", json!(7)),
            ("later", json!({"enabled": false, "files": []})),
        ] {
            assert_eq!(found_with(name, value, ""), [""; 0]);
        }
    }

    #[test]
    fn each_drifted_field_is_named_and_cannot_be_accepted() {
        let config = linux().0;
        let mut cases = vec![
            (
                "mounts",
                json!([config["mounts"][0], {"location": "/home", "mountPoint": "/home"}]),
            ),
            ("mounts[0].location", json!("/home")),
            ("mounts[0].9p.securityModel", json!("passthrough")),
            ("mounts[0].9p.cache", json!("loose")),
            ("mountType", json!("reverse-sshfs")),
            (
                "portForwards",
                json!([config["portForwards"][0], {"guestPort": 80, "static": true}]),
            ),
            ("portForwards[0].guestIPMustBeZero", json!(true)),
            ("portForwards[0].proto", json!("tcp")),
            ("portForwards[0].guestPortRange", json!([1, 1024])),
            ("portForwards[0].ignore", json!(null)),
            (
                "images",
                json!([{"location": "/other"}, config["images"][0]]),
            ),
            ("hostResolver.enabled", json!(false)),
            ("user.uid", json!(1000)),
            ("video.display", json!("vnc")),
            ("audio.device", json!("default")),
            ("propagateProxyEnv", json!(null)),
        ];
        let switches = [
            "nestedVirtualization",
            "containerd.user",
            "ssh.forwardAgent",
            "ssh.loadDotSSHPubKeys",
        ];
        cases.extend(switches.map(|name| (name, json!(true))));
        cases.extend(MUST_BE_UNSET.map(|name| (name, json!(["a"]))));
        for (name, value) in cases {
            let found = found_with(name, value.clone(), &format!("{name}: {value}"));
            assert!(
                matches!(&found[..], [one] if one.starts_with(&format!("{name}: should be"))),
                "{name}: {found:?}"
            );
        }
    }

    #[test]
    fn a_mac_boots_only_debians_image() {
        let official = "https://cloud.debian.org/a.qcow2";
        for image in [
            json!({"location": "https://cloud.debian.org.example/a.qcow2"}),
            json!({"location": official, "kernel": {"location": "/kernel"}}),
        ] {
            let (mut config, template) = mac();
            config["images"][0] = image;
            assert!(compare(&config, &template, true, "")[0].starts_with("images: "));
        }
    }

    #[test]
    fn an_unknown_field_is_refused_until_the_user_accepts_its_value() {
        for name in [
            "later",
            "ssh.later",
            "mounts[0].later",
            "vmOpts.vz.rosetta.enabled",
            "param.token",
        ] {
            let [refusal] = &found_with(name, json!("a"), "")[..] else {
                panic!("{name}")
            };
            assert!(
                refusal.starts_with(name) && refusal.ends_with(ACCEPTED_FILE),
                "{refusal}"
            );
            let line = refusal.split('`').nth(1).unwrap();
            assert_eq!(found_with(name, json!("a"), line), [""; 0]);
            assert_eq!(found_with(name, json!("b"), line).len(), 1);
        }
    }

    #[test]
    fn scripts_and_variables_are_not_printed() {
        for name in PRIVATE {
            let found = found_with(name, json!({"name": "secret"}), "");
            assert!(
                matches!(&found[..], [one] if !one.contains("secret")),
                "{found:?}"
            );
        }
    }
}
