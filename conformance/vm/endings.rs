//! Tests how acceptance runs end: with one job or several, after a signal, and without their broker
//! or VM.

use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;

use nix::sys::signal::Signal::{SIGINT, SIGKILL};
use nix::sys::signal::kill;
use nix::unistd::Pid;
use serde_json::Value;

use crate::support::{
    Workdir, assert_has, descendants, eventually, is_alive, processes_in, verdicts,
};

fn result(workdir: &Workdir) -> Value {
    serde_json::from_slice(&fs::read(workdir.path("stdout")).unwrap()).unwrap()
}

/// Returns the network namespaces in which a descendant of `parent` runs together with QEMU.
fn namespaces_with_a_vm(parent: Pid) -> BTreeSet<PathBuf> {
    let is_qemu = |name: &String| name.starts_with("qemu-system");
    descendants(&parent.to_string())
        .iter()
        .filter_map(|(pid, _)| fs::read_link(format!("/proc/{pid}/ns/net")).ok())
        .filter(|namespace| *namespace != fs::read_link("/proc/self/ns/net").unwrap())
        .filter(|namespace| processes_in(namespace).iter().any(is_qemu))
        .collect()
}

#[test]
fn a_broker_killed_in_mid_run_makes_its_scenarios_inconclusive() {
    let workdir = Workdir::new();
    let mut run = workdir.start(
        "acceptance --all --jobs 1 --format json --only delegated-read --only no-table-c --only tree-only",
    );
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
        workdir.start(
            "acceptance --all --jobs 1 --only hypervisor --only drift-detection --only live-config",
        )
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
        "acceptance --jobs 1 --format json --posture open --only tree-only --only drift-detection --only live-config",
    );
    run.wait_for("[ 1/");
    kill(workdir.lock_holder("vm/qemu.lock"), SIGKILL).unwrap();
    assert_eq!(run.finish(), Some(3));
    assert_eq!(
        verdicts(&result(&workdir)),
        ["pass", "inconclusive", "pass"]
    );
}

#[test]
#[ignore = "starts four guests"]
fn two_jobs_leave_nothing_after_a_ctrl_c_and_a_crash() {
    for (signal, code) in [(SIGINT, Some(130)), (SIGKILL, None)] {
        let workdir = Workdir::new();
        let mut run = workdir.start("acceptance --quick --jobs 2");
        run.wait_for("Measuring in 2 labs");
        run.wait_for("[ 1/");
        let mut namespaces = BTreeSet::new();
        eventually("each job has a VM in a seal of its own", || {
            namespaces = namespaces_with_a_vm(run.pid());
            namespaces.len() == 2
        });
        assert_eq!(workdir.labs().len(), 2);
        let started = descendants(&run.pid().to_string());

        kill(run.pid(), signal).unwrap();
        assert_eq!(run.finish(), code);
        eventually("every process of the run has ended", || {
            let lives = |(pid, _): &(String, String)| is_alive(Pid::from_raw(pid.parse().unwrap()));
            !started.iter().any(lives) && namespaces.iter().all(|one| processes_in(one).is_empty())
        });
        eventually("both labs are gone", || workdir.labs().is_empty());
    }
}

#[test]
#[ignore = "starts three guests"]
fn two_jobs_give_the_verdicts_of_one() {
    let workdir = Workdir::new();
    fs::create_dir(workdir.path("own")).unwrap();
    let fails = "id: own-fails\nguarantee: lifecycle\ntitle: A test\n\
                 steps: [{ name: a, run: { from: guest, sh: echo a, prints: b } }]";
    fs::write(workdir.path("own/fails.yaml"), fails).unwrap();
    let only = "--only tree-only --only no-table-c --only metadata-reject --only own-fails";

    let [one, two] = [1, 2].map(|jobs| {
        let line = format!("acceptance --format json --jobs {jobs} --scenarios own {only}");
        let mut run = workdir.start(&line);
        if jobs == 2 {
            run.wait_for("Measuring in 2 labs");
        }
        assert_eq!(run.finish(), Some(1));
        result(&workdir)
    });
    let in_each_posture = ["pass", "pass", "pass", "fail"];
    assert_eq!(verdicts(&one), in_each_posture.repeat(2));
    let cases = |run: &Value| {
        let keys = ["scenario", "posture", "verdict", "measured_in"];
        let entries = run["results"].as_array().unwrap().iter();
        Vec::from_iter(entries.map(|entry| keys.map(|key| entry[key].clone())))
    };
    assert_eq!(cases(&one), cases(&two));
    assert!(cases(&two).contains(&["tree-only", "closed", "pass", "open"].map(Value::from)));
}
