//! `lever up`, killed at each step, run twice at once, and run for two instances.

use std::time::Duration;

use super::{Team, build_image, edit, inside};
use crate::seal;
use crate::support::{Desk, assert_has};

/// Kills `lever up` a while after the first line that holds `text`.
fn kill_up(desk: &Desk, text: &str, delay: Duration) {
    let mut up = desk.start("-v up --fresh --no-attach");
    up.wait_for(text);
    std::thread::sleep(delay);
    up.child.kill().unwrap();
    up.child.wait().unwrap();
}

fn assert_no_agent_without_the_firewall(desk: &Desk) {
    let asked = desk.lever("status --format json").output().unwrap();
    // A guest that does not answer yet has run nothing of Lever's.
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
fn a_killed_up_is_healed_by_the_next() {
    if !seal::enter() {
        return;
    }
    let Team(desk) = &Team::of_shells();
    let moment = Duration::from_millis(100);
    // Each `up` takes over from the one before, and is killed one step further on.
    for step in [
        "+ qemu-img",
        "+ ssh-keygen",
        "guest true",
        "Provisioning",
        "set -e\\nprintf",
        "broker serve",
    ] {
        kill_up(
            desk,
            step,
            if step == "Provisioning" {
                moment * 20
            } else {
                Duration::ZERO
            },
        );
        assert_no_agent_without_the_firewall(desk);
        println!("killed at {step}");
    }
    build_image(desk);
    desk.says("up --no-attach", 0);
    let heals = || {
        assert_no_agent_without_the_firewall(desk);
        desk.says("up --no-attach", 0);
        assert_has(
            &inside(desk, "manager", "wget -qO- $LEVER_GATEWAY/tools", 0),
            &["db"],
        );
    };
    for (step, delay) in [
        ("Starting the manager", 0),
        ("agents.lock", 0),
        ("agents.lock", 12),
        ("agents.lock", 25),
    ] {
        kill_up(desk, step, moment * delay);
        heals();
        println!("killed {delay}00 ms after {step}");
    }
}

#[test]
#[ignore = "takes minutes; run `make test-agents`"]
fn two_instances_run_side_by_side_and_two_commands_take_turns() {
    if !seal::enter() {
        return;
    }
    let teams = [Team::of_shells(), Team::of_shells()];
    let [Team(one), Team(other)] = &teams;
    edit(other, "name: team", "name: other");
    edit(
        other,
        "broker:",
        "broker:\n  jail_port: 9443\n  admin_port: 9444",
    );
    edit(other, ":3201", ":3202");
    std::thread::scope(|scope| {
        for desk in [one, other] {
            scope.spawn(|| build_image(desk));
        }
    });
    let said = std::thread::scope(|scope| {
        [one, one, other]
            .map(|desk| scope.spawn(|| desk.says("up --no-attach", 0)))
            .map(|up| up.join().unwrap())
    });
    let started = said
        .each_ref()
        .map(|said| said.contains("manager   started"));
    assert!(started[0] != started[1] && started[2], "{said:?}");
    assert_eq!(one.says("audit", 0).matches("/enrol").count(), 1);

    one.says("msg send manager for-one", 0);
    other.says("msg send manager for-other", 0);
    assert_eq!(
        inside(one, "manager", "lever-manager msg list", 0),
        "user:operator: for-one\n"
    );
    one.says("destroy", 0);
    assert_eq!(
        inside(other, "manager", "lever-manager msg list", 0),
        "user:operator: for-other\n"
    );
}
