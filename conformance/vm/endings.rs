//! Tests acceptance runs that are interrupted, or that lose their broker or VM.

use std::fs;

use nix::sys::signal::Signal::{SIGINT, SIGKILL};
use nix::sys::signal::kill;
use serde_json::Value;

use crate::support::{Workdir, assert_has, eventually, processes_in, verdicts};

fn result(workdir: &Workdir) -> Value {
    serde_json::from_slice(&fs::read(workdir.path("stdout")).unwrap()).unwrap()
}

#[test]
fn a_broker_killed_in_mid_run_makes_its_scenarios_inconclusive() {
    let workdir = Workdir::new();
    let mut run = workdir
        .start("acceptance --format json --only delegated-read --only no-table-c --only tree-only");
    run.wait_for("[ 1/");
    kill(workdir.lock_holder("broker-process.lock"), SIGKILL).unwrap();
    assert_eq!(run.finish(), Some(3));
    // Switching posture starts a new broker, which must not hide that the first broker died.
    assert_eq!(
        verdicts(&result(&workdir))[2..],
        ["pass", "inconclusive", "inconclusive", "pass"]
    );
}

#[test]
fn two_runs_at_once_leave_nothing_after_a_ctrl_c_and_a_crash() {
    let workdirs = [Workdir::new(), Workdir::new()];
    let runs = workdirs.each_ref().map(|workdir| {
        workdir.start("acceptance --only hypervisor --only drift-detection --only live-config")
    });
    for ((workdir, mut run), (signal, code)) in workdirs
        .iter()
        .zip(runs)
        .zip([(SIGINT, Some(130)), (SIGKILL, None)])
    {
        run.wait_for("[ 1/6] pass");
        let namespace = fs::read_link(format!("/proc/{}/ns/net", run.pid())).unwrap();
        assert_has(
            &processes_in(&namespace).join(" "),
            &["qemu-system", "lever-tool-db"],
        );
        let qemu = fs::read_to_string(format!(
            "/proc/{}/status",
            workdir.lock_holder("vm/qemu.lock")
        ))
        .unwrap();
        assert!(
            qemu.contains("Seccomp:\t2") && !qemu.contains("Uid:\t0\t"),
            "{qemu}"
        );
        kill(run.pid(), signal).unwrap();
        assert_eq!(run.finish(), code);
        eventually("the lab is gone", || {
            workdir.labs().is_empty() && processes_in(&namespace).is_empty()
        });
    }
}

#[test]
#[ignore = "boots a second guest"]
fn a_vm_killed_from_outside_is_inconclusive_and_the_run_goes_on() {
    let workdir = Workdir::new();
    let mut run = workdir.start(
        "acceptance --format json --posture open --only tree-only --only drift-detection --only live-config",
    );
    run.wait_for("[ 1/");
    kill(workdir.lock_holder("vm/qemu.lock"), SIGKILL).unwrap();
    assert_eq!(run.finish(), Some(3));
    assert_eq!(
        verdicts(&result(&workdir)),
        ["pass", "inconclusive", "pass"]
    );
}
