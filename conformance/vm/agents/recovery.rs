//! Tests `lever up` when it is killed at each step, run twice at once, and run for two instances.

use std::time::Duration;

use super::{Team, build_image, edit, in_container};
use crate::seal;
use crate::support::{Workdir, assert_has};

/// Starts `lever up`, waits for a line that contains `text`, and kills the command after `delay`.
fn kill_up(workdir: &Workdir, text: &str, delay: Duration) {
    let mut up = workdir.start("-v up --fresh --no-attach");
    up.wait_for(text);
    std::thread::sleep(delay);
    up.child.kill().unwrap();
    up.child.wait().unwrap();
}

fn assert_no_agent_without_the_firewall(workdir: &Workdir) {
    let asked = workdir.lever("status --format json").output().unwrap();
    // If the guest does not answer yet, Lever cannot have started an agent there.
    let Ok(status) = serde_json::from_slice::<serde_json::Value>(&asked.stdout) else {
        return;
    };
    let running = status["agents"]
        .as_array()
        .unwrap()
        .iter()
        .any(|agent| agent["phase"] == "running");
    assert!(
        !running || status["drift"] == serde_json::json!([]),
        "{status}"
    );
}

#[test]
#[ignore = "takes minutes; run `make test-agents`"]
fn the_next_up_recovers_from_a_killed_up() {
    if !seal::enter() {
        return;
    }
    let Team(workdir) = &Team::with_shell_agents();
    let moment = Duration::from_millis(100);
    // Each `up` continues from the previous attempt, and is killed one step later.
    for step in [
        "+ qemu-img",
        "+ ssh-keygen",
        "guest true",
        "Provisioning",
        "in the guest: CommitRules",
        "broker serve",
    ] {
        kill_up(
            workdir,
            step,
            if step == "Provisioning" {
                moment * 20
            } else {
                Duration::ZERO
            },
        );
        assert_no_agent_without_the_firewall(workdir);
        println!("killed at {step}");
    }
    build_image(workdir);
    workdir.expect_exit("up --no-attach", 0);
    let assert_next_up_recovers = || {
        assert_no_agent_without_the_firewall(workdir);
        workdir.expect_exit("up --no-attach", 0);
        assert_has(
            &in_container(workdir, "manager", "wget -qO- $LEVER_GATEWAY/tools", 0),
            &["db"],
        );
    };
    for (step, delay) in [
        ("Starting the manager", 0),
        ("in the guest: StartAgent", 0),
        ("in the guest: StartAgent", 12),
        ("in the guest: StartAgent", 25),
    ] {
        kill_up(workdir, step, moment * delay);
        assert_next_up_recovers();
        println!("killed {delay}00 ms after {step}");
    }
}

#[test]
#[ignore = "takes minutes; run `make test-agents`"]
fn two_instances_run_side_by_side_and_two_commands_take_turns() {
    if !seal::enter() {
        return;
    }
    let teams = [Team::with_shell_agents(), Team::with_shell_agents()];
    let [Team(one), Team(other)] = &teams;
    edit(other, "name: team", "name: other");
    edit(
        other,
        "broker:",
        "broker:\n  jail_port: 9443\n  admin_port: 9444",
    );
    edit(other, ":3201", ":3202");
    std::thread::scope(|scope| {
        for workdir in [one, other] {
            scope.spawn(|| build_image(workdir));
        }
    });
    let output = std::thread::scope(|scope| {
        [one, one, other]
            .map(|workdir| scope.spawn(|| workdir.expect_exit("up --no-attach", 0)))
            .map(|up| up.join().unwrap())
    });
    let started = output
        .each_ref()
        .map(|output| output.contains("manager   started"));
    assert!(started[0] != started[1] && started[2], "{output:?}");
    assert_eq!(one.expect_exit("audit", 0).matches("/enrol").count(), 1);

    one.expect_exit("msg send manager for-one", 0);
    other.expect_exit("msg send manager for-other", 0);
    assert_eq!(
        in_container(one, "manager", "lever-manager msg list", 0),
        "user:operator: for-one\n"
    );
    one.expect_exit("destroy", 0);
    assert_eq!(
        in_container(other, "manager", "lever-manager msg list", 0),
        "user:operator: for-other\n"
    );
}
