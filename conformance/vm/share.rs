//! Tests the shared tree: large trees, the file server, and extra mounts.

use std::fs;
use std::os::unix::fs::MetadataExt;

use nix::sys::resource::{Resource, setrlimit};
use nix::sys::signal::{SIGKILL, kill};

use crate::seal;
use crate::support::{
    Instance, Workdir, assert_has, eventually, is_alive, lock_holder, run_checks,
};

const SERVER: &str = ".lever-state/vm/file-server.lock";

#[test]
#[ignore = "boots a guest three times"]
fn the_tree_is_kept_shared_and_is_the_only_share() {
    if !seal::enter() {
        return;
    }
    setrlimit(Resource::RLIMIT_NOFILE, 1024, 1024).unwrap();
    let Instance(workdir) = &Instance::emulated();
    workdir.expect_exit("apply", 0);
    run_checks(&[
        ("confined", &|| the_server_has_no_privilege(workdir)),
        ("large", &|| a_large_tree_needs_few_descriptors(workdir)),
        ("dead server", &|| {
            a_dead_server_is_shown_and_replaced(workdir)
        }),
        ("new tree", &|| {
            a_replaced_tree_is_drift_and_is_then_mounted(workdir)
        }),
        ("extra mount", &|| an_extra_mount_stops_the_machine(workdir)),
    ]);
}

fn the_server_has_no_privilege(workdir: &Workdir) {
    let status = fs::read_to_string(format!(
        "/proc/{}/status",
        lock_holder(&workdir.path(SERVER))
    ))
    .unwrap();
    let owner = workdir.path("workspace").metadata().unwrap().uid();
    assert_has(
        &status,
        &[
            &format!("Uid: {owner} {owner} {owner} {owner}"),
            "NoNewPrivs: 1",
        ],
    );
}

fn a_large_tree_needs_few_descriptors(workdir: &Workdir) {
    for dir in (0..400).map(|number| workdir.path(&format!("workspace/large/{number}"))) {
        fs::create_dir_all(&dir).unwrap();
        (0..500).for_each(|file| fs::write(dir.join(file.to_string()), "").unwrap());
    }
    assert_eq!(
        workdir.in_guest("find large -type f -size -1 | wc -l; echo written >after; cat after"),
        "200000\nwritten\n"
    );
    fs::remove_dir_all(workdir.path("workspace/large")).unwrap();
}

fn a_dead_server_is_shown_and_replaced(workdir: &Workdir) {
    workdir.in_guest("echo kept >~/on-the-disk");
    let server = lock_holder(&workdir.path(SERVER));
    kill(server, SIGKILL).unwrap();
    eventually("the server has ended", || !is_alive(server));
    assert_has(
        &workdir.expect_exit("status", 0),
        &["its file server has died; run `lever apply`"],
    );
    workdir.expect_exit("exec -- true", 1);
    workdir.expect_exit("apply", 0);
    assert_eq!(
        workdir.in_guest("cp ~/on-the-disk .; cat on-the-disk"),
        "kept\n"
    );
}

fn a_replaced_tree_is_drift_and_is_then_mounted(workdir: &Workdir) {
    let owner = workdir.path("workspace").metadata().unwrap();
    fs::rename(workdir.path("workspace"), workdir.path("old")).unwrap();
    fs::create_dir(workdir.path("workspace")).unwrap();
    std::os::unix::fs::chown(
        workdir.path("workspace"),
        Some(owner.uid()),
        Some(owner.gid()),
    )
    .unwrap();
    assert_has(&workdir.expect_exit("verify", 1), &["moved or replaced"]);
    workdir.expect_exit("apply", 0);
    workdir.in_guest("touch new");
    assert!(workdir.path("workspace/new").exists() && !workdir.path("old/new").exists());
}

fn an_extra_mount_stops_the_machine(workdir: &Workdir) {
    workdir.as_guest_root("mkdir -p /srv/share && mount --bind /lever /srv/share");
    assert_has(&workdir.expect_exit("apply", 1), &["share at /srv/share"]);
    assert_eq!(workdir.json("status", 0)["machine"], "stopped");
}
