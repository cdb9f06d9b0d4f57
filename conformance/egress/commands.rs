//! `lever egress allow`, `remove` and `check`, on a jail that is not running.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};

use crate::support::*;

#[test]
fn allow_and_remove_change_only_the_list() {
    let config = format!("\u{feff}# mine\n{CLOSED}allow_hosts:\n  - github # code\ncpus: 4\n")
        .replace('\n', "\r\n");
    let instance = Instance::new(&config);
    fs::rename(instance.path("lever.yaml"), instance.path("real.yaml")).unwrap();
    fs::set_permissions(instance.path("real.yaml"), PermissionsExt::from_mode(0o640)).unwrap();
    symlink("real.yaml", instance.path("lever.yaml")).unwrap();

    assert_has(
        &instance.egress("check a.example.org", 1),
        &["lever egress allow a.example.org"],
    );
    for _ in 0..2 {
        assert_has(
            &instance.egress("allow *.Example.org.", 0),
            &["Allowed *.example.org", "next start"],
        );
    }
    let added = config.replace("cpus", "  - \"*.example.org\"\r\ncpus");
    assert_eq!(instance.read("real.yaml"), added);
    assert_has(
        &instance.egress("check a.example.org", 0),
        &["allow_hosts has *.example.org"],
    );
    assert_has(
        &instance.egress("remove a.example.org", 1),
        &["still allowed, by *.example.org"],
    );
    assert_has(
        &instance.egress("remove api.github.com", 1),
        &["still allowed, by github"],
    );
    assert_has(
        &instance.egress("remove other.test", 2),
        &["has no entry other.test"],
    );

    instance.egress("remove *.example.org", 0);
    assert_eq!(instance.read("real.yaml"), config);
    assert!(instance.path("lever.yaml").is_symlink());
    let mode = instance
        .path("real.yaml")
        .metadata()
        .unwrap()
        .permissions()
        .mode();
    assert_eq!(mode & 0o777, 0o640);
}

#[test]
fn a_refused_edit_leaves_the_file_as_it_was() {
    let open = CLOSED.replace("closed", "open");
    let denying = format!("{CLOSED}deny_hosts: ['*.paste.test']\n");
    let subscription =
        format!("{CLOSED}allow_hosts: [claude]\nbroker: {{ llm_auth: subscription }}\n");
    let shared = format!("{CLOSED}allow_hosts: &hosts [a.test]\nmanager: {{ command: *hosts }}\n");
    for (config, line, code, complaint) in [
        (CLOSED, "allow *.com", 2, "anyone's server"),
        (CLOSED, "allow 10.0.0.5:5432", 2, "private:10.0.0.5:5432"),
        (CLOSED, "allow private:169.254.169.254:80", 2, "never"),
        (&open, "allow a.test", 2, "this jail is open"),
        (
            &denying,
            "allow a.paste.test",
            2,
            "deny_hosts has *.paste.test",
        ),
        (
            &subscription,
            "remove claude",
            2,
            "cuts `subscription` agents off",
        ),
        (&shared, "allow b.test", 1, "edit the file"),
    ] {
        let instance = Instance::new(config);
        assert_has(&instance.egress(line, code), &[complaint]);
        assert_eq!(instance.read("lever.yaml"), config);
    }
}

#[test]
fn edits_at_the_same_time_are_all_kept() {
    let instance = &Instance::new(CLOSED);
    std::thread::scope(|scope| {
        for index in 0..6 {
            scope.spawn(move || instance.egress(&format!("allow n{index}.test"), 0));
        }
    });
    assert_eq!(instance.read("lever.yaml").matches(".test").count(), 6);
}

#[test]
fn check_names_the_rule_in_both_postures() {
    let lists =
        "allow_hosts: [a.test, 'private:10.0.0.5:5432']\ndeny_hosts: [b.test, 198.51.100.0/24]\n";
    let [closed, open] =
        ["closed", "open"].map(|own| Instance::new(&(CLOSED.replace("closed", own) + lists)));
    for (instance, target, code, rule) in [
        (&closed, "A.test.:80", 0, "allow-hosts"),
        (&closed, "a.test:22", 1, "not-listed"),
        (&closed, "10.0.0.5:5432", 0, "allow-hosts"),
        (&closed, "10.0.0.5:5433", 1, "firewall"),
        (&closed, "[2001:db8:5::1]:443", 1, "firewall"),
        (&open, "b.test", 1, "deny-hosts"),
        (&open, "198.51.100.7", 1, "deny-hosts"),
        (&open, "10.0.0.5:5432", 1, "firewall"),
        (&open, "c.test:22", 0, "open"),
    ] {
        let answer = instance.egress(&format!("check {target} --format json"), code);
        assert_has(&answer, &[&format!("\"rule\": \"{rule}\"")]);
    }
}
