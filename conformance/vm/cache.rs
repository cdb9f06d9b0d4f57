//! Tests a corrupt image cache, and Ctrl-C while the cache is filled. Each test has its own cache.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::Command;

use nix::sys::signal::{SIGINT, kill};

use crate::support::{Workdir, assert_has, descendants, eventually};

const SMALL_RUN: &str = "acceptance --posture open --only live-config";

fn with_empty_cache() -> Workdir {
    let mut workdir = Workdir::new();
    // Without root, mmdebstrap works in the temporary directory under other uids.
    fs::set_permissions(workdir.path(""), fs::Permissions::from_mode(0o711)).unwrap();
    fs::set_permissions(workdir.path("labs"), fs::Permissions::from_mode(0o1777)).unwrap();
    workdir.env.push(("XDG_CACHE_HOME", workdir.path("cache")));
    workdir
}

fn with_a_copy_of_the_image() -> Workdir {
    let (image, workdir) = (
        Workdir::new().expect_exit("image build --only guest", 0),
        with_empty_cache(),
    );
    let images = workdir.path("cache/lever/images");
    fs::create_dir_all(&images).unwrap();
    assert!(
        Command::new("cp")
            .args(["-a", image.lines().next().unwrap()])
            .arg(images)
            .status()
            .unwrap()
            .success()
    );
    workdir
}

fn cached(workdir: &Workdir, kind: &str) -> Vec<PathBuf> {
    let listed = workdir.json("image list", 0);
    let entries = listed
        .as_array()
        .unwrap()
        .iter()
        .filter(|entry| entry["kind"] == kind);
    entries
        .map(|entry| entry["path"].as_str().unwrap().into())
        .collect()
}

/// Overwrites the start of a file, and keeps the file's size and modification time.
fn corrupt(path: &Path) {
    fs::set_permissions(path, fs::Permissions::from_mode(0o644)).unwrap();
    let file = File::options().write(true).open(path).unwrap();
    let modified = file.metadata().unwrap().modified().unwrap();
    file.write_all_at(&[0x55; 4096], 0).unwrap();
    file.set_modified(modified).unwrap();
}

#[test]
#[ignore = "needs Debian's mirror"]
fn ctrl_c_in_the_image_build_leaves_nothing() {
    let workdir = with_empty_cache();
    for program in ["apt-get", "dpkg"] {
        let mut run = workdir.start("image build --only guest");
        run.wait_for("Building the guest image");
        let mut started = Vec::new();
        eventually(program, || {
            started = descendants(&run.pid().to_string());
            started.iter().any(|(_, name)| name == program)
        });
        kill(run.pid(), SIGINT).unwrap();
        assert_eq!(run.finish(), Some(130));
        let lives = |(pid, _): &(String, _)| fs::read_link(format!("/proc/{pid}/ns/net")).is_ok();
        eventually("its programs have ended", || !started.iter().any(lives));
        assert_eq!(
            (workdir.labs(), cached(&workdir, "images")),
            (vec![], vec![]),
            "in {program}"
        );
    }
}

#[test]
#[ignore = "takes snapshots"]
fn a_snapshot_is_made_again_after_ctrl_c_and_after_damage() {
    let workdir = with_a_copy_of_the_image();
    let is_being_saved = || {
        cached(&workdir, "snapshots")
            .iter()
            .any(|partial| partial.join("memory").exists())
    };
    for moment in [&(|| true) as &dyn Fn() -> bool, &is_being_saved] {
        let mut run = workdir.start(SMALL_RUN);
        run.wait_for("to take a snapshot");
        eventually("the moment has come", moment);
        kill(run.pid(), SIGINT).unwrap();
        assert_eq!(run.finish(), Some(130));
        assert_eq!(
            (workdir.labs(), cached(&workdir, "snapshots")),
            (vec![], vec![])
        );
    }
    workdir.expect_exit(SMALL_RUN, 0);

    let memory = cached(&workdir, "snapshots")[0].join("memory");
    fs::remove_file(&memory).unwrap();
    fs::write(&memory, "damaged").unwrap();
    assert_has(
        &workdir.expect_exit(SMALL_RUN, 0),
        &["is damaged, so it is made again"],
    );
    corrupt(&memory);
    assert_has(
        &workdir.expect_exit(SMALL_RUN, 0),
        &["the boot snapshot is made again"],
    );
}

#[test]
#[ignore = "takes a snapshot, and boots twice more"]
fn where_no_snapshot_restores_the_guest_boots_cold() {
    let mut workdir = with_a_copy_of_the_image();
    let (qemu, path) = (
        format!("qemu-system-{}", std::env::consts::ARCH),
        std::env::var("PATH").unwrap(),
    );
    let wrapper = format!(
        "#!/bin/sh\ncase $* in *-incoming*) exit 1 ;; esac\nPATH='{path}' exec {qemu} \"$@\"\n"
    );
    fs::write(workdir.path(&qemu), wrapper).unwrap();
    fs::set_permissions(workdir.path(&qemu), fs::Permissions::from_mode(0o755)).unwrap();
    workdir.env.push((
        "PATH",
        format!("{}:{path}", workdir.path("").display()).into(),
    ));

    assert_has(
        &workdir.expect_exit(SMALL_RUN, 0),
        &[
            "a boot snapshot does not work here",
            "Booting the guest ...",
        ],
    );
    assert!(
        !workdir.expect_exit(SMALL_RUN, 0).contains("snapshot"),
        "the snapshot was tried again"
    );
}

#[test]
#[ignore = "copies the image"]
fn a_corrupt_image_is_reported_and_removed() {
    let workdir = with_a_copy_of_the_image();
    corrupt(&cached(&workdir, "images")[0].join("base.qcow2"));
    assert_has(
        &workdir.expect_exit(SMALL_RUN, 1),
        &["the cached image was damaged"],
    );
    assert!(cached(&workdir, "images").is_empty());
}
