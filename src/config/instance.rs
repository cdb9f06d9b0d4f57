//! Checks the top-level keys, and the rules that involve more than one section.

use std::path::{Path, PathBuf};

use clap::ValueEnum;

use super::findings::{Findings, quoted};
use super::model::{Accel, BackendKind, LlmAuth, Resources, Security, TreeMode, UncheckedConfig};
use super::{agents, broker, hide, hosts, names, paths, raw, units};
use crate::policy::Posture;

/// Runs every check that needs only the file's text. `path` is the file's absolute path.
pub fn check(raw: &raw::Instance, path: PathBuf, findings: &mut Findings) -> UncheckedConfig {
    let root = path.parent().unwrap_or(Path::new("/")).to_owned();
    let name = findings
        .required("name", "shop", &raw.name, names::name)
        .unwrap_or_default();
    let backend = findings.required("backend", "qemu", &raw.backend, |text| {
        names::choice(text, BackendKind::value_variants())
    });
    let tree_mode = names::choice(&raw.tree_mode, &[TreeMode::Live, TreeMode::Copy]);
    let tree_mode = findings
        .check("tree_mode", tree_mode)
        .unwrap_or(TreeMode::Copy);
    let tree = findings.required("tree", "workspace", &raw.tree, |text| match tree_mode {
        TreeMode::Live => paths::tree(text),
        TreeMode::Copy => paths::on_host(text, &root),
    });
    let tree = root.join(tree.unwrap_or_default());
    let resources = resources(raw, findings);
    let egress = findings.check(
        "egress",
        names::choice(&raw.egress, Posture::value_variants()),
    );
    if raw.scion.is_some() {
        findings.note(
            "scion",
            "this key of the Go Lever has no effect, since agents run on podman directly",
        );
    }
    let security = security(&raw.security, findings);
    let broker = broker::check(raw, &root, findings);
    let (manager, workers) = agents::check(raw, &root, &broker, &security, resources, findings);

    let allow_hosts = hosts::allowed(&raw.allow_hosts, egress, findings);
    let deny_hosts = hosts::denied(&raw.deny_hosts, findings);
    let is_subscription = broker.llm_auth == LlmAuth::Subscription;
    if egress == Some(Posture::Closed)
        && is_subscription
        && !hosts::lists_a_model(&allow_hosts, &broker.llm_upstream)
    {
        let fix = "add `allow_hosts: [claude]`, or use `llm_auth: api-key` or `egress: open`";
        findings.refuse(
            "egress",
            format_args!("`closed` cuts `subscription` agents off from the model; {fix}"),
        );
    }
    if raw.nested_virt && backend == Some(BackendKind::Orbstack) {
        findings.refuse(
            "nested_virt",
            "OrbStack has no nested virtualization; remove this key",
        );
    }
    UncheckedConfig {
        name,
        backend: backend.unwrap_or(BackendKind::Qemu),
        tree: tree.canonicalize().unwrap_or(tree),
        egress: egress.unwrap_or(Posture::Closed),
        allow_hosts,
        deny_hosts,
        resources,
        tree_mode,
        hide: hide::check(&raw.hide, tree_mode, findings),
        path,
        text: findings.source_text().to_owned(),
        root,
        manager,
        workers,
        broker,
        security,
        remarks: findings.take_remarks(),
    }
}

/// Checks the keys that depend on the host's platform. `os` and `arch` are spelled as in
/// [`std::env::consts`].
pub fn check_host(config: &UncheckedConfig, os: &str, arch: &str, findings: &mut Findings) {
    if config.resources.nested_virt && (os, arch) != ("linux", "x86_64") {
        let message = format!(
            "this needs an x86_64 Linux host, and this one is {arch} {os}; remove this key"
        );
        findings.refuse("nested_virt", message);
    }
}

fn resources(raw: &raw::Instance, findings: &mut Findings) -> Resources {
    let default = Resources::default();
    let memory = findings.optional("memory", &raw.memory, |text| {
        units::parse_mib(text, 512..=4 << 20)
    });
    let disk = findings.optional("disk", &raw.disk, |text| {
        units::parse_mib(text, 1 << 10..=16 << 20)
    });
    let accel = findings.optional("accel", &raw.accel, |text| {
        names::choice(text, Accel::value_variants())
    });
    Resources {
        cpus: findings
            .optional("cpus", &raw.cpus, units::parse_cpus)
            .unwrap_or(default.cpus),
        memory_mib: memory.unwrap_or(default.memory_mib),
        disk_mib: disk.unwrap_or(default.disk_mib),
        nested_virt: raw.nested_virt,
        accel: accel.unwrap_or(default.accel),
    }
}

fn security(raw: &raw::Security, findings: &mut Findings) -> Security {
    let key = "security.allowed_image_registries";
    if raw.allowed_image_registries.is_empty() && findings.is_written(key) {
        findings.warn(
            key,
            "an empty list allows every registry; list the allowed ones, or remove the key",
        );
    }
    let registries = raw
        .allowed_image_registries
        .iter()
        .enumerate()
        .filter_map(|(index, text)| {
            let registry = names::image(text.trim_end_matches('/')).map_err(|_| {
                format!(
                    "{} is not a registry; write one like localhost or registry.example/team",
                    quoted(text)
                )
            });
            findings.check(&format!("{key}.{index}"), registry)
        });
    Security {
        allowed_image_registries: registries.collect(),
        require_image_digest: raw.require_image_digest,
    }
}
