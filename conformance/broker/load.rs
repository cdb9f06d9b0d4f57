//! Load tests, each of which runs in its own network namespace.

use std::collections::BTreeSet;
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::{Value, json};

use crate::support::*;
use crate::tools::{instance_with_script_tool, surviving_pids};

#[test]
#[ignore = "kills 200 brokers"]
fn kill_9_loses_no_acknowledged_revocation_and_leaves_no_tool() {
    const ROUNDS: usize = 200;
    const PER_ROUND: usize = 40;
    if !seal::enter() {
        return;
    }
    let mut random = fastrand::Rng::with_seed(9);
    let mut instance = instance_with_script_tool();
    let (mut acknowledged, mut epoch, mut cut_short) = (BTreeSet::new(), 0, 0);
    for round in 0..ROUNDS {
        let names: Vec<_> = (0..PER_ROUND)
            .map(|number| format!("w{round}-{number}"))
            .collect();
        let workers = names.iter().map(String::as_str).chain(["worker"]);
        instance.config["workers"] = workers
            .map(|name| json!({ "name": name, "dir": name }))
            .collect();
        // In one round of four, kill the broker while it starts. In the others, kill it during
        // revocations.
        if round % 4 == 0 {
            instance.spawn()
        } else {
            instance.restart()
        }
        let pid = Pid::from_raw(instance.broker.as_ref().unwrap().0.id() as i32);
        let delay = Duration::from_micros(random.u64(..40_000));
        std::thread::scope(|scope| {
            scope.spawn(|| {
                std::thread::sleep(delay);
                kill(pid, Signal::SIGKILL).unwrap();
            });
            let ask = |route, body: Value| {
                instance.try_admin(route, &[&instance.admin_header()], &body.to_string())
            };
            let finished = names.iter().try_for_each(|name| {
                ask("POST /revoke", json!({ "agent": name }))?.ok();
                acknowledged.insert(name.clone());
                ask("POST /bump-epoch", json!({}))?.ok();
                epoch += 1;
                std::io::Result::Ok(())
            });
            cut_short += usize::from(finished.is_err());
        });
        instance.broker = None;
        eventually("no tool is left", || surviving_pids(&instance).is_empty());
        instance.write("pids", "", 0o600);
    }

    instance.restart();
    assert!(
        instance.admin("GET /epoch", json!({})).ok()["epoch"]
            .as_u64()
            .unwrap()
            >= epoch
    );
    let key = new_key();
    for name in &acknowledged {
        let client = instance.client(Some((&instance.certify(name, &key, -600, 600), &key)));
        client.send("GET /tools", &[], "").refused(403, "revoked");
    }
    println!(
        "{ROUNDS} kills, {cut_short} before the last request; all {} acknowledged revocations held",
        acknowledged.len()
    );
    assert!(!acknowledged.is_empty() && cut_short > 0);
}

#[test]
#[ignore = "opens 3,000 connections"]
fn the_broker_serves_in_64_mib_under_a_huge_body_and_idle_connections() {
    if !seal::enter() {
        return;
    }
    let instance = Instance::start(Mock::always_ok());
    let (manager, worker, stranger) = (
        instance.manager(),
        instance.enrol("worker"),
        instance.client(None),
    );
    let token = manager.obtain("ext", "read");
    let mut established = manager.connect().unwrap();
    established.exchange("GET /tools", &[], "").unwrap().ok();

    let mut idle: Vec<_> = (0..1000)
        .map(|_| Connection::plain(stranger.port).unwrap())
        .collect();
    idle.extend((0..1000).map(|_| worker.connect().unwrap()));
    // An idle connection costs the most memory when it stops just short of both the header limit
    // and the body limit.
    let (header, body) = ("x".repeat(8000), " ".repeat(16_383));
    let unfinished =
        format!("POST /enrol HTTP/1.1\r\nx: {header}\r\ncontent-length: 16384\r\n\r\n{body}");
    for _ in 0..1000 {
        idle.push(stranger.connect().unwrap());
        idle.last_mut().unwrap().write(&unfinished).unwrap();
    }
    for framing in [
        "content-length: 67108864\r\n\r\n",
        "transfer-encoding: chunked\r\n\r\n4000000\r\n",
    ] {
        let mut connection = stranger.connect().unwrap();
        connection
            .write(&format!("POST /enrol HTTP/1.1\r\n{framing}"))
            .unwrap();
        // The broker may close the connection before the whole body is sent.
        let _ = connection.write(&" ".repeat(64 << 20));
        connection.reply().unwrap().refused(413, "too-large");
    }

    established.exchange("GET /tools", &[], "").unwrap().ok();
    manager.read(&token).ok();
    instance.enrol("other");
    instance.revoke("worker");
    let status = std::fs::read_to_string(format!(
        "/proc/{}/status",
        instance.broker.as_ref().unwrap().0.id()
    ))
    .unwrap();
    let peak = status
        .lines()
        .find_map(|line| line.strip_prefix("VmHWM:"))
        .unwrap();
    let peak_mib = peak.trim().trim_end_matches(" kB").parse::<f64>().unwrap() / 1024.0;
    println!("peak resident memory: {peak_mib:.1} MiB");
    assert!(peak_mib < 64.0);
}
