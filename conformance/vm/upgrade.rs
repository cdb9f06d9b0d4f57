//! Tests taking over an instance that the first release created. `make test-upgrade` builds that
//! release's programs.

use std::fs;
use std::path::PathBuf;

use crate::seal;
use crate::support::{Instance, LIMIT, Workdir, assert_has};

fn run_first_release(workdir: &Workdir, line: &str) {
    let programs =
        PathBuf::from(std::env::var_os("LEVER_RELEASED").expect("run `make test-upgrade`"));
    let mut lever = assert_cmd::Command::new(programs.join("lever"));
    lever
        .args(line.split(' '))
        .current_dir(workdir.path(""))
        .envs(workdir.env.clone())
        .timeout(LIMIT)
        .assert()
        .success();
}

fn first_release_instance() -> Instance {
    let instance = Instance::emulated();
    let workdir = &instance.0;
    let config = fs::read_to_string(workdir.path("lever.yaml")).unwrap();
    fs::write(
        workdir.path("lever.yaml"),
        config + "workers: [{ name: one, dir: one }]\n",
    )
    .unwrap();
    for line in [
        "apply",
        "exec -- touch /home/lever/on-the-disk in-the-tree",
        "revoke one",
        "broker bump-epoch",
    ] {
        run_first_release(workdir, line);
    }
    run_first_release(workdir, "msg send manager hello");
    instance
}

fn keys(workdir: &Workdir) -> [Vec<u8>; 4] {
    ["ca.key", "ca.crt", "broker.key", "admin.token"]
        .map(|name| fs::read(workdir.path(".lever-state").join(name)).unwrap())
}

fn assert_taken_over(workdir: &Workdir, keys_before: &[Vec<u8>; 4], share: &str) {
    assert_eq!(&keys(workdir), keys_before);
    assert_has(
        &workdir.in_guest("ls ~/on-the-disk in-the-tree; grep ' /lever ' /proc/mounts"),
        &[share],
    );
    assert_has(&workdir.expect_exit("msg send one hello", 1), &["revoked"]);
    workdir.expect_exit("msg send manager again", 0);
    assert_has(
        &workdir.expect_exit("audit", 0),
        &["/revoke for one", "/bump-epoch"],
    );
    workdir.expect_exit("verify", 0);
}

#[test]
#[ignore = "needs the first release's programs"]
fn a_running_instance_is_taken_over() {
    if !seal::enter() {
        return;
    }
    let Instance(workdir) = &first_release_instance();
    let before = keys(workdir);
    assert_has(
        &workdir.expect_exit("status", 0),
        &["lever-shop on qemu, running", "not filtered on the host"],
    );
    assert_has(
        &workdir.expect_exit("apply", 0),
        &["already running", "run `lever stop`, then `lever apply`"],
    );
    assert_taken_over(workdir, &before, "9p");
    assert_has(
        &workdir.expect_exit("verify", 0),
        &["limit firewall-integrity / live-host-firewall"],
    );
    assert_has(&workdir.expect_exit("broker bump-epoch", 0), &["now 2"]);
    workdir.expect_exit("stop", 0);
    assert_has(
        &workdir.expect_exit("apply", 0),
        &["filtered on the host, verified"],
    );
    assert_taken_over(workdir, &before, "virtiofs");
}

#[test]
#[ignore = "needs the first release's programs"]
fn a_stopped_instance_is_taken_over() {
    if !seal::enter() {
        return;
    }
    let Instance(workdir) = &first_release_instance();
    run_first_release(workdir, "stop");
    let before = keys(workdir);
    assert_has(
        &workdir.expect_exit("apply", 0),
        &["filtered on the host, verified"],
    );
    assert_taken_over(workdir, &before, "virtiofs");
    assert_has(&workdir.expect_exit("broker bump-epoch", 0), &["now 2"]);
}
