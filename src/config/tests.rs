//! Tests that the command line cannot reach. The tests of config files are in `conformance/config`.

use std::fs;
use std::time::Duration;

use super::findings::Findings;
use super::yaml::Source;
use super::*;
use crate::util::exit::BadInput;

#[test]
fn teardown_needs_only_the_text() {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join(FILE_NAME);
    let text = "name: shop\nbackend: lima\ntree: gone\nmanager: { prompt_file: gone.md }\n\
                workers: [{ name: a, dir: a }]\nbroker: { api_key_file: gone.key, admin_port: 9000 }\n";
    fs::write(&path, text).unwrap();
    assert!(load(Some(&path)).is_err());
    assert_eq!(load_unchecked(Some(&path)).unwrap().broker.admin_port, 9000);

    fs::create_dir(dir.path().join("gone")).unwrap();
    std::os::unix::fs::symlink("/", dir.path().join("gone/a")).unwrap();
    assert_eq!(
        load_unchecked(Some(&path)).unwrap().machine_name(),
        "lever-shop"
    );

    fs::write(&path, text.replace("shop", "../shop")).unwrap();
    assert!(load_unchecked(Some(&path)).unwrap_err().is::<BadInput>());
}

#[test]
fn nested_virt_needs_x86_linux() {
    let source = Source::new("f", "name: a\nbackend: lima\ntree: t\nnested_virt: true");
    let verdict = |os, arch| {
        let mut findings = Findings::new(&source, Vec::new());
        let config = instance::check(&source.parse().unwrap(), "/f".into(), &mut findings);
        instance::check_host(&config, os, arch, &mut findings);
        findings.finish().map_err(|error| error.to_string())
    };
    assert_eq!(verdict("linux", "x86_64"), Ok(()));
    for (os, arch) in [
        ("macos", "x86_64"),
        ("macos", "aarch64"),
        ("linux", "aarch64"),
    ] {
        let expected = format!(
            "f:4: nested_virt: this needs an x86_64 Linux host, and this one is {arch} {os}; remove this key"
        );
        assert_eq!(verdict(os, arch), Err(expected));
    }
}

#[test]
fn durations_accept_go_syntax_and_days() {
    let cases = [
        ("0", 0),
        ("250ms", 250),
        ("1h30m", 5_400_000),
        ("1.5h", 5_400_000),
        ("1d", 86_400_000),
        ("1m 1s", 61_000),
        (".5s", 500),
    ];
    for (text, millis) in cases {
        assert_eq!(
            parse_duration(text),
            Ok(Duration::from_millis(millis)),
            "{text}"
        );
    }
    for text in [
        "",
        "5",
        "m",
        "-5m",
        "1h-5m",
        "1M",
        "1w",
        "1,5h",
        "1.2.3s",
        ".s",
        "1e3s",
        "99999999999d",
    ] {
        assert!(parse_duration(text).is_err(), "{text}");
    }
}

#[test]
fn durations_and_sizes_read_back_as_they_are_shown() {
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..1000 {
        let number = random.u64(..) >> random.u32(..64);
        let duration = Duration::from_nanos(number);
        assert_eq!(
            parse_duration(&units::show_duration(duration)),
            Ok(duration)
        );
        assert_eq!(
            units::parse_mib(&units::show_mib(number), 0..=u64::MAX),
            Ok(number)
        );
    }
}

#[test]
fn the_applied_config_reads_back_as_it_was_written() {
    let dir = tempfile::tempdir().unwrap();
    let text = r#"{ name: shop, backend: qemu, tree: workspace, broker: { api_key_file: ./sk-ant-key },
                    manager: { command: ["a\x7f\u2028"], prompt_file: ./~/prompt } }"#;
    std::fs::write(dir.path().join(FILE_NAME), text).unwrap();
    let written = load_unchecked(Some(dir.path())).unwrap();
    std::fs::create_dir(written.state_dir()).unwrap();
    record_applied(&written).unwrap();
    let applied = applied_in(&written.root).unwrap().unwrap();
    let fields =
        |config: UncheckedConfig| format!("{:?}", (config.manager, config.broker, config.tree));
    assert_eq!(fields(applied), fields(written));
}
