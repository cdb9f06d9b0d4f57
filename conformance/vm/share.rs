//! The shared tree of an instance: its size, its server, and what else may be mounted.

use std::fs;
use std::os::unix::fs::MetadataExt;

use nix::sys::resource::{Resource, setrlimit};
use nix::sys::signal::{SIGKILL, kill};

use crate::seal;
use crate::support::{Desk, Instance, assert_has, each_of, eventually, holder, is_alive};

const SERVER: &str = ".lever-state/vm/file-server.lock";

#[test]
#[ignore = "boots a guest three times"]
fn the_tree_is_kept_shared_and_is_the_only_share() {
    if !seal::enter() {
        return;
    }
    setrlimit(Resource::RLIMIT_NOFILE, 1024, 1024).unwrap();
    let Instance(desk) = &Instance::emulated();
    desk.says("apply", 0);
    each_of(&[
        ("confined", &|| the_server_has_no_privilege(desk)),
        ("large", &|| a_large_tree_needs_few_descriptors(desk)),
        ("dead server", &|| a_dead_server_is_shown_and_replaced(desk)),
        ("new tree", &|| {
            a_replaced_tree_is_drift_and_is_then_mounted(desk)
        }),
        ("extra mount", &|| a_mount_too_many_stops_the_machine(desk)),
    ]);
}

fn the_server_has_no_privilege(desk: &Desk) {
    let status =
        fs::read_to_string(format!("/proc/{}/status", holder(&desk.path(SERVER)))).unwrap();
    let owner = desk.path("workspace").metadata().unwrap().uid();
    assert_has(
        &status,
        &[
            &format!("Uid: {owner} {owner} {owner} {owner}"),
            "NoNewPrivs: 1",
        ],
    );
}

fn a_large_tree_needs_few_descriptors(desk: &Desk) {
    for dir in (0..400).map(|number| desk.path(&format!("workspace/large/{number}"))) {
        fs::create_dir_all(&dir).unwrap();
        (0..500).for_each(|file| fs::write(dir.join(file.to_string()), "").unwrap());
    }
    assert_eq!(
        desk.in_guest("find large -type f -size -1 | wc -l; echo written >after; cat after"),
        "200000\nwritten\n"
    );
    fs::remove_dir_all(desk.path("workspace/large")).unwrap();
}

fn a_dead_server_is_shown_and_replaced(desk: &Desk) {
    desk.in_guest("echo kept >~/on-the-disk");
    let server = holder(&desk.path(SERVER));
    kill(server, SIGKILL).unwrap();
    eventually("the server has ended", || !is_alive(server));
    assert_has(
        &desk.says("status", 0),
        &["its file server has died; run `lever apply`"],
    );
    desk.says("exec -- true", 1);
    desk.says("apply", 0);
    assert_eq!(
        desk.in_guest("cp ~/on-the-disk .; cat on-the-disk"),
        "kept\n"
    );
}

fn a_replaced_tree_is_drift_and_is_then_mounted(desk: &Desk) {
    let owner = desk.path("workspace").metadata().unwrap();
    fs::rename(desk.path("workspace"), desk.path("old")).unwrap();
    fs::create_dir(desk.path("workspace")).unwrap();
    std::os::unix::fs::chown(desk.path("workspace"), Some(owner.uid()), Some(owner.gid())).unwrap();
    assert_has(&desk.says("verify", 1), &["moved or replaced"]);
    desk.says("apply", 0);
    desk.in_guest("touch new");
    assert!(desk.path("workspace/new").exists() && !desk.path("old/new").exists());
}

fn a_mount_too_many_stops_the_machine(desk: &Desk) {
    desk.as_guest_root("mkdir -p /srv/share && mount --bind /lever /srv/share");
    assert_has(&desk.says("apply", 1), &["share at /srv/share"]);
    assert_eq!(desk.json("status", 0)["machine"], "stopped");
}
