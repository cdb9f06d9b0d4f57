//! Moves a test or a benchmark into a network namespace that has only loopback.

use std::process::Command;

/// This variable names a file to which the inner run writes its test's name, as proof that the test
/// ran.
const RECEIPT: &str = "LEVER_SEAL_RECEIPT";

/// Returns `true` inside the namespace. Outside, reruns the calling test in a new namespace, and
/// returns `false`.
///
/// Call this from the test's own thread, because the harness names that thread after the test.
pub fn enter() -> bool {
    let thread = std::thread::current();
    let test = thread
        .name()
        .expect("call seal::enter from the test's own thread");
    if let Some(receipt) = std::env::var_os(RECEIPT) {
        let interfaces = if_addrs::get_if_addrs().unwrap();
        assert!(
            interfaces.iter().all(if_addrs::Interface::is_loopback),
            "the namespace has a way out"
        );
        std::fs::write(receipt, test).unwrap();
        return true;
    }
    let mut unshare = Command::new("unshare");
    if !nix::unistd::geteuid().is_root() {
        unshare.args(["--user", "--map-current-user", "--keep-caps"]);
    }
    let script =
        r#"ulimit -n "$(ulimit -Hn)"; PATH=$PATH:/usr/sbin:/sbin; ip link set lo up && exec "$@""#;
    unshare
        .args(["--net", "sh", "-c", script, "sh"])
        .arg(std::env::current_exe().unwrap());
    // A benchmark has no harness, so it runs on the main thread and takes no filter.
    if test != "main" {
        unshare.args(["--exact", "--nocapture", "--include-ignored", test]);
    }
    let receipt = tempfile::NamedTempFile::new().unwrap();
    unshare.env(RECEIPT, receipt.path());
    let status = unshare
        .status()
        .expect("this needs Linux, with unshare from util-linux");
    assert!(
        status.success(),
        "the run in the namespace failed: {status}"
    );
    // The harness also exits 0 when its filter matches no test.
    let entered = std::fs::read_to_string(receipt.path()).unwrap();
    assert_eq!(entered, test, "the test did not run in the namespace");
    false
}
