//! An instance that the first release made, with that release's own programs. `make test-upgrade` builds them.

use std::fs;
use std::path::PathBuf;

use crate::seal;
use crate::support::{Desk, Instance, LIMIT, assert_has};

fn released(desk: &Desk, line: &str) {
    let programs =
        PathBuf::from(std::env::var_os("LEVER_RELEASED").expect("run `make test-upgrade`"));
    let mut lever = assert_cmd::Command::new(programs.join("lever"));
    lever
        .args(line.split(' '))
        .current_dir(desk.path(""))
        .envs(desk.env.clone())
        .timeout(LIMIT)
        .assert()
        .success();
}

fn made_by_the_release() -> Instance {
    let instance = Instance::emulated();
    let desk = &instance.0;
    let config = fs::read_to_string(desk.path("lever.yaml")).unwrap();
    fs::write(
        desk.path("lever.yaml"),
        config + "workers: [{ name: one, dir: one }]\n",
    )
    .unwrap();
    for line in [
        "apply",
        "exec -- touch /home/lever/on-the-disk in-the-tree",
        "revoke one",
        "broker bump-epoch",
    ] {
        released(desk, line);
    }
    released(desk, "msg send manager hello");
    instance
}

fn keys(desk: &Desk) -> [Vec<u8>; 4] {
    ["ca.key", "ca.crt", "broker.key", "admin.token"]
        .map(|name| fs::read(desk.path(".lever-state").join(name)).unwrap())
}

fn assert_taken_over(desk: &Desk, keys_before: &[Vec<u8>; 4], share: &str) {
    assert_eq!(&keys(desk), keys_before);
    assert_has(
        &desk.in_guest("ls ~/on-the-disk in-the-tree; grep ' /lever ' /proc/mounts"),
        &[share],
    );
    assert_has(&desk.says("msg send one hello", 1), &["revoked"]);
    desk.says("msg send manager again", 0);
    assert_has(&desk.says("audit", 0), &["/revoke for one", "/bump-epoch"]);
    desk.says("verify", 0);
}

#[test]
#[ignore = "needs the first release's programs"]
fn a_running_instance_is_taken_over() {
    if !seal::enter() {
        return;
    }
    let Instance(desk) = &made_by_the_release();
    let before = keys(desk);
    assert_has(&desk.says("status", 0), &["lever-shop on qemu, running"]);
    assert_has(
        &desk.says("apply", 0),
        &["already running", "run `lever stop`, then `lever apply`"],
    );
    assert_taken_over(desk, &before, "9p");
    assert_has(&desk.says("broker bump-epoch", 0), &["now 2"]);
    desk.says("stop", 0);
    desk.says("apply", 0);
    assert_taken_over(desk, &before, "virtiofs");
}

#[test]
#[ignore = "needs the first release's programs"]
fn a_stopped_instance_is_taken_over() {
    if !seal::enter() {
        return;
    }
    let Instance(desk) = &made_by_the_release();
    released(desk, "stop");
    let before = keys(desk);
    desk.says("apply", 0);
    assert_taken_over(desk, &before, "virtiofs");
    assert_has(&desk.says("broker bump-epoch", 0), &["now 2"]);
}
