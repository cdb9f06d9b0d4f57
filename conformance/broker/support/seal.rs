//! Moves a load test or a benchmark into a network namespace that has only loopback.

use std::process::Command;

const MARK: &str = "LEVER_IN_OWN_NAMESPACE";

/// Returns true inside the namespace. Outside, runs this program again with `arguments` in one, and returns false.
pub fn enter(arguments: &[&str]) -> bool {
    if std::env::var_os(MARK).is_some() {
        let interfaces = if_addrs::get_if_addrs().unwrap();
        assert!(interfaces.iter().all(if_addrs::Interface::is_loopback), "the namespace has a way out");
        return true;
    }
    let mut unshare = Command::new("unshare");
    if !nix::unistd::geteuid().is_root() {
        unshare.args(["--user", "--map-current-user", "--keep-caps"]);
    }
    let script = r#"ulimit -n "$(ulimit -Hn)"; PATH=$PATH:/usr/sbin:/sbin; ip link set lo up && exec "$@""#;
    unshare.args(["--net", "sh", "-c", script, "sh"]).arg(std::env::current_exe().unwrap()).args(arguments);
    let status = unshare.env(MARK, "1").status().expect("this needs Linux, with unshare from util-linux");
    assert!(status.success(), "the run in the namespace failed: {status}");
    false
}
