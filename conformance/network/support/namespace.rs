//! Further namespaces, for a test that is already sealed.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;

use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, setns, unshare};

/// A network namespace. A socket or process that is made in it stays in it.
pub struct Namespace(File);

impl Namespace {
    pub fn create() -> Self {
        let make = || {
            unshare(CloneFlags::CLONE_NEWNET).unwrap();
            ip("link set lo up");
            skip_duplicate_address_detection();
            Self(File::open("/proc/thread-self/ns/net").unwrap())
        };
        std::thread::spawn(make).join().unwrap()
    }

    pub fn run<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let inside = || {
            setns(&self.0, CloneFlags::CLONE_NEWNET).unwrap();
            work()
        };
        std::thread::scope(|scope| scope.spawn(inside).join().unwrap())
    }
}

/// Runs `ip` commands, one on each line, in the calling thread's namespace.
pub fn ip(batch: &str) {
    let mut ip = assert_cmd::Command::new("sh");
    ip.args(["-c", "PATH=$PATH:/usr/sbin:/sbin; exec ip -batch -"]);
    ip.write_stdin(batch).assert().success();
}

/// Saves the second that a later link would spend on checking that its IPv6 addresses are free, in
/// the calling thread's namespace. Only an address that is added with `nodad` is usable at once.
pub fn skip_duplicate_address_detection() {
    fs::write("/proc/sys/net/ipv6/conf/default/accept_dad", "0").unwrap();
}

/// Gives the calling thread, and the processes that it starts, an `/etc/resolv.conf` of their own.
/// Returns the file, which can be rewritten in place.
pub fn replace_resolv_conf(text: &str) -> tempfile::NamedTempFile {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(text.as_bytes()).unwrap();
    fs::set_permissions(&file, fs::Permissions::from_mode(0o644)).unwrap();
    let none = None::<&str>;
    unshare(CloneFlags::CLONE_NEWNS).unwrap();
    mount(none, "/", none, MsFlags::MS_REC | MsFlags::MS_PRIVATE, none).unwrap();
    let source = Some(file.path());
    mount(source, "/etc/resolv.conf", none, MsFlags::MS_BIND, none).unwrap();
    file
}
