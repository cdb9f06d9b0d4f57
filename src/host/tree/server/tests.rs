//! Tests the file server with ordinary requests, and with requests that guest root could forge.

use std::ffi::CStr;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::PathBuf;

use virtiofsd::filesystem::{Context, Extensions, FileSystem, ROOT_ID, SetattrValid};
use virtiofsd::fuse::SetattrIn;

use super::attributes;
use super::attributes::RunUser;
use super::requests::SharedTree;

struct Fixture {
    dir: tempfile::TempDir,
    served: SharedTree,
}

fn caller() -> Context {
    Context {
        uid: 0.into(),
        gid: 0.into(),
        pid: 7,
    }
}

fn errno<T>(outcome: io::Result<T>) -> Option<i32> {
    outcome.err().and_then(|error| error.raw_os_error())
}

impl Fixture {
    fn new() -> Self {
        let dir = tempfile::tempdir().unwrap();
        fs::create_dir_all(dir.path().join("tree/dir")).unwrap();
        fs::write(dir.path().join("tree/dir/file"), "inside").unwrap();
        fs::create_dir(dir.path().join("outside")).unwrap();
        fs::write(dir.path().join("outside/file"), "outside").unwrap();
        let served =
            SharedTree::new(File::open(dir.path().join("tree")).unwrap(), (1000, 1000)).unwrap();
        Self { dir, served }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    fn node(&self, names: &[&CStr]) -> u64 {
        names.iter().fold(ROOT_ID, |parent, name| {
            self.served.lookup(caller(), parent, name).unwrap().inode
        })
    }

    fn open(&self, node: u64) -> io::Result<u64> {
        Ok(self
            .served
            .open(caller(), node, false, libc::O_RDWR as u32)?
            .0
            .unwrap())
    }

    fn create(&self, parent: u64, name: &CStr, mode: u32) -> io::Result<u64> {
        let flags = libc::O_WRONLY as u32;
        Ok(self
            .served
            .create(
                caller(),
                parent,
                name,
                mode,
                false,
                flags,
                0,
                Extensions::default(),
            )?
            .0
            .inode)
    }

    fn outside(&self) -> (usize, [i64; 3]) {
        let file = self.path("outside/file").metadata().unwrap();
        (
            self.path("outside").read_dir().unwrap().count(),
            [file.len() as i64, file.ctime(), file.ctime_nsec()],
        )
    }
}

#[test]
fn no_request_takes_a_name_that_leaves_its_directory() {
    let fixture = Fixture::new();
    let (served, file, none) = (
        &fixture.served,
        fixture.node(&[c"dir", c"file"]),
        Extensions::default,
    );
    for name in [c"..", c".", c"", c"../outside/file", c"/etc", c"dir/file"] {
        let refusals = [
            errno(served.lookup(caller(), ROOT_ID, name)),
            errno(fixture.create(ROOT_ID, name, 0o644)),
            errno(served.mkdir(caller(), ROOT_ID, name, 0o755, 0, none())),
            errno(served.mknod(caller(), ROOT_ID, name, libc::S_IFIFO, 0, 0, none())),
            errno(served.symlink(caller(), c"x", ROOT_ID, name, none())),
            errno(served.link(caller(), file, ROOT_ID, name)),
            errno(served.unlink(caller(), ROOT_ID, name)),
            errno(served.rmdir(caller(), ROOT_ID, name)),
            errno(served.rename(caller(), ROOT_ID, name, ROOT_ID, c"x", 0)),
            errno(served.rename(caller(), ROOT_ID, c"dir", ROOT_ID, name, 0)),
        ];
        assert_eq!(refusals, [Some(libc::EINVAL); 10], "{name:?}");
    }
}

#[test]
fn no_request_follows_a_symlink() {
    let fixture = Fixture::new();
    symlink("../outside", fixture.path("tree/to-dir")).unwrap();
    symlink("../outside/file", fixture.path("tree/to-file")).unwrap();
    symlink("../outside/new", fixture.path("tree/dangling")).unwrap();
    let (served, before) = (&fixture.served, fixture.outside());
    let (to_dir, to_file) = (fixture.node(&[c"to-dir"]), fixture.node(&[c"to-file"]));

    assert_eq!(
        errno(served.lookup(caller(), to_dir, c"file")),
        Some(libc::ENOTDIR)
    );
    assert_eq!(
        errno(served.opendir(caller(), to_dir, 0)),
        Some(libc::ENOTDIR)
    );
    assert_eq!(
        errno(served.unlink(caller(), to_dir, c"file")),
        Some(libc::ENOTDIR)
    );
    assert_eq!(
        errno(fixture.create(to_dir, c"new", 0o644)),
        Some(libc::ENOTDIR)
    );
    assert!(fixture.open(to_file).is_err() && fixture.create(ROOT_ID, c"dangling", 0o644).is_err());
    let change = |valid| served.setattr(caller(), to_file, SetattrIn::default(), None, valid);
    assert!(change(SetattrValid::SIZE).is_err() && change(SetattrValid::MODE).is_err());
    change(SetattrValid::MTIME).unwrap();
    served.link(caller(), to_file, ROOT_ID, c"second").unwrap();
    assert!(fixture.path("tree/second").is_symlink());
    assert_eq!(fixture.outside(), before);
}

#[test]
fn a_directory_that_is_swapped_for_a_symlink_is_not_followed() {
    let fixture = Fixture::new();
    let (dir, file) = (fixture.node(&[c"dir"]), fixture.node(&[c"dir", c"file"]));
    fs::rename(fixture.path("tree/dir"), fixture.path("tree/moved")).unwrap();
    symlink("../outside", fixture.path("tree/dir")).unwrap();
    assert_eq!(errno(fixture.open(file)), Some(libc::ESTALE));
    assert_eq!(
        errno(fixture.create(dir, c"new", 0o644)),
        Some(libc::ESTALE)
    );
    assert_eq!(fixture.node(&[c"moved"]), dir);
    fixture.open(file).unwrap();
}

#[test]
fn no_device_and_no_setuid_file_is_made() {
    let fixture = Fixture::new();
    let served = &fixture.served;
    for kind in [libc::S_IFCHR, libc::S_IFBLK] {
        let made = served.mknod(
            caller(),
            ROOT_ID,
            c"device",
            kind | 0o666,
            0,
            0,
            Extensions::default(),
        );
        assert_eq!(errno(made), Some(libc::EPERM));
    }
    assert!(
        served
            .rename(
                caller(),
                ROOT_ID,
                c"dir",
                ROOT_ID,
                c"x",
                libc::RENAME_WHITEOUT
            )
            .is_err()
    );
    let program = fixture.create(ROOT_ID, c"program", 0o6700).unwrap();
    assert_eq!(
        fixture.path("tree/program").metadata().unwrap().mode(),
        0o100700
    );
    let wanted = SetattrIn {
        mode: 0o6755,
        ..SetattrIn::default()
    };
    served
        .setattr(caller(), program, wanted, None, SetattrValid::MODE)
        .unwrap();
    assert_eq!(
        fixture.path("tree/program").metadata().unwrap().mode(),
        0o100755
    );
}

#[test]
fn an_open_after_a_change_on_the_host_gets_estale_once() {
    let fixture = Fixture::new();
    let file = fixture.node(&[c"dir", c"file"]);
    fixture.open(file).unwrap();
    fs::write(fixture.path("tree/dir/file"), "longer than before").unwrap();
    assert_eq!(errno(fixture.open(file)), Some(libc::ESTALE));
    fixture.open(file).unwrap();

    fs::write(fixture.path("tree/dir/new"), "saved by an editor").unwrap();
    fs::rename(fixture.path("tree/dir/new"), fixture.path("tree/dir/file")).unwrap();
    assert_eq!(errno(fixture.open(file)), Some(libc::ESTALE));
    assert_ne!(fixture.node(&[c"dir", c"file"]), file);
}

#[test]
fn a_node_follows_its_file_through_renames_and_never_takes_another() {
    let fixture = Fixture::new();
    let (served, dir, file) = (
        &fixture.served,
        fixture.node(&[c"dir"]),
        fixture.node(&[c"dir", c"file"]),
    );
    let size = |node| {
        served
            .getattr(caller(), node, None)
            .map(|(found, _)| found.size)
    };
    served
        .rename(caller(), ROOT_ID, c"dir", ROOT_ID, c"renamed", 0)
        .unwrap();
    assert_eq!(size(file).unwrap(), 6);
    let handle = fixture.open(file).unwrap();
    served.unlink(caller(), dir, c"file").unwrap();
    assert_eq!(size(file).unwrap(), 6);
    served
        .release(caller(), file, 0, handle, false, false, None)
        .unwrap();
    assert_ne!(fixture.create(dir, c"file", 0o644).unwrap(), file);
    assert_eq!(errno(size(file)), Some(libc::ESTALE));
}

#[test]
fn an_open_does_not_reach_a_held_file_that_the_host_has_moved_aside() {
    let fixture = Fixture::new();
    let file = fixture.node(&[c"dir", c"file"]);
    fixture.open(file).unwrap();
    fs::rename(
        fixture.path("tree/dir/file"),
        fixture.path("tree/dir/backup"),
    )
    .unwrap();
    fixture.served.getattr(caller(), file, None).unwrap();
    assert_eq!(errno(fixture.open(file)), Some(libc::ESTALE));
}

#[test]
fn a_deleted_fifo_keeps_its_attributes() {
    let fixture = Fixture::new();
    let fifo = fixture.served.mknod(
        caller(),
        ROOT_ID,
        c"fifo",
        libc::S_IFIFO | 0o600,
        0,
        0,
        Extensions::default(),
    );
    fixture.served.unlink(caller(), ROOT_ID, c"fifo").unwrap();
    assert_eq!(
        fixture
            .served
            .getattr(caller(), fifo.unwrap().inode, None)
            .unwrap()
            .0
            .nlink,
        0
    );
}

#[test]
fn files_of_two_devices_get_different_numbers() {
    let (found, user) = (fs::metadata("/").unwrap(), RunUser { uid: 0, gid: 0 });
    let number_under =
        |root_device| attributes::for_guest(&found, user, &mut vec![root_device]).ino;
    assert_eq!(number_under(found.dev()), found.ino());
    assert_ne!(number_under(found.dev() + 1), found.ino());
}
