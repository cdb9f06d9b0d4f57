//! The package presets, worked out from mirrors in the sealed namespace.
//!
//! Scripts stand in for npm, pip, go and apt, which a host may lack. `make test-network` uses the real
//! clients.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use crate::seal;
use crate::support::*;

const NPM_PAGE: &str =
    r#"{"versions": {"1.0.0": {"dist": {"tarball": "https://npm-files.test/a.tgz"}}}}"#;

/// The script fails unless it runs outside the instance, where it finds no project's settings.
fn install_client(instance: &mut Instance, dir: &str, name: &str, prints: &str) {
    fs::create_dir_all(instance.path(dir)).unwrap();
    let path = instance.path(dir).join(name);
    fs::write(
        &path,
        format!("#!/bin/sh\n[ \"$PWD\" = / ] && printf '{prints}\\n'\n"),
    )
    .unwrap();
    fs::set_permissions(path, PermissionsExt::from_mode(0o755)).unwrap();
    let dirs = ["workspace", "bin"].map(|own| instance.path(own).display().to_string());
    instance.env.push(("PATH", dirs.join(":")));
}

#[test]
fn each_preset_is_its_client_s_index_and_that_index_s_download_host() {
    if !seal::enter() {
        return;
    }
    let _names = serve_names();
    let heads = serve_pages(&[
        ("/npm/is-number", NPM_PAGE),
        (
            "/simple/six/",
            r#"<a href="https://ad.test/"><a href="http://wheels.test:81/six.whl#x">"#,
        ),
        (
            "/cargo/config.json",
            r#"{"dl": "https://crate-files.test/{crate}"}"#,
        ),
    ]);
    let mut instance = Instance::new(CLOSED);
    for (name, prints) in [
        ("npm", "http://me:hunter2@npm.test/npm/"),
        (
            "pip3",
            "  -i, --index-url <url>  The index (default http://pip.test/simple). More",
        ),
        ("go", "https://go.test,direct\\nsums.test+abc"),
        (
            "apt-get",
            "Debian trixie http://apt.test/debian/\\nOther x http://other.test/",
        ),
    ] {
        install_client(&mut instance, "bin", name, prints);
    }
    let cargo =
        "[source]\ncrates-io.replace-with = 'm'\nm.registry = 'sparse+http://cargo.test/cargo/'\n";
    fs::write(instance.path("bin/config.toml"), cargo).unwrap();
    instance
        .env
        .push(("CARGO_HOME", instance.path("bin").display().to_string()));

    for (preset, hosts) in [
        ("npm", "npm-files.test:443, npm.test:80"),
        ("pypi", "pip.test:80, wheels.test:81"),
        ("crates", "cargo.test:80, crate-files.test:443"),
        ("go", "go.test:443, sums.test:443"),
        ("debian", "apt.test:80"),
    ] {
        let said = instance.egress(&format!("allow {preset}"), 0);
        assert_eq!(said.matches("The preset").count(), 1, "{said}");
        assert_has(&said, &[&format!("The preset {preset} is {hosts}\n")]);
    }
    assert_has(
        &instance.egress("check npm-files.test", 0),
        &["allow_hosts has npm"],
    );
    instance.egress("check npm-files.test:80", 1);
    let saved = instance.read(".lever-state/presets.json");
    assert_has(
        &saved,
        &["http://npm.test/npm/", "sparse+http://cargo.test/cargo/"],
    );
    assert!(!(saved + &String::from_iter(heads.try_iter())).contains("hunter2"));
}

#[test]
fn a_change_is_reported_and_a_failure_opens_nothing_new() {
    if !seal::enter() {
        return;
    }
    let _names = serve_names();
    let _heads = serve_pages(&[("/is-number", NPM_PAGE)]);
    let mut instance = Instance::new(CLOSED);
    install_client(&mut instance, "workspace", "npm", "http://planted.test/");
    let mut allow_with = |registry| {
        install_client(&mut instance, "bin", "npm", registry);
        instance.egress("allow npm", 0)
    };
    assert_has(
        &allow_with("http://offline.invalid/"),
        &["warning", "allows nothing"],
    );
    assert_has(
        &allow_with("http://a.test/"),
        &["is a.test:80, npm-files.test:443"],
    );
    assert_has(
        &allow_with("http://b.test/"),
        &["is b.test:80", "it was a.test:80"],
    );
    assert_has(
        &allow_with("http://offline.invalid/"),
        &["warning", "stays b.test:80"],
    );
    for (host, code) in [
        ("b.test", 0),
        ("a.test", 1),
        ("offline.invalid", 1),
        ("planted.test", 1),
    ] {
        instance.egress(&format!("check {host}:80"), code);
    }

    fs::write(instance.path("workspace/config.toml"), "").unwrap();
    std::os::unix::fs::symlink("../workspace/config.toml", instance.path("bin/.npmrc")).unwrap();
    instance
        .env
        .push(("HOME", instance.path("bin").display().to_string()));
    assert_has(
        &instance.egress("allow npm", 0),
        &["stays b.test:80", "leads into a tree"],
    );
    instance.env.push((
        "CARGO_HOME",
        instance.path("workspace").display().to_string(),
    ));
    assert_has(
        &instance.egress("allow crates", 0),
        &["allows nothing", "in a tree"],
    );
}
