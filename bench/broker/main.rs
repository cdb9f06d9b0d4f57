//! Compares a token-checked `tools/call` with nginx as a plain mTLS proxy, and measures how much
//! `/llm` adds to the time to first byte.
//!
//! Run `cargo bench --bench broker`. The benchmark exits 1 if a target is missed.

mod load;
mod rig;
#[path = "../../conformance/broker/support/seal.rs"]
mod seal;

use std::process::ExitCode;
use std::time::{Duration, Instant};

use load::{Connection, post};
use rig::{BACKEND_PORT, BROKER_PORT, NGINX_PORT, Rig};
use serde_json::json;

const CONNECTIONS: usize = 16;
const ROUNDS: usize = 5;
const ROUND: Duration = Duration::from_secs(2);
const FIRST_BYTE_SAMPLES: usize = 2000;

const MAX_CPU_RATIO: f64 = 2.0;
const MIN_RATE_RATIO: f64 = 0.6;
const MAX_ADDED_MS: f64 = 1.0;

struct Round {
    calls: u64,
    rate: f64,
    cpu_us: f64,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    if !seal::enter() {
        return ExitCode::SUCCESS;
    }
    let rig = Rig::start().await;
    let calls_hold = gated_calls(&rig).await;
    let llm_holds = first_byte(&rig).await;
    if calls_hold && llm_holds {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    }
}

async fn gated_calls(rig: &Rig) -> bool {
    let token = mint(
        rig,
        json!({ "tool": "db", "op": "read", "constraints": { "table": "A", "filter": "alice" } }),
    )
    .await;
    let call = |table| {
        let arguments = json!({ "table": table, "filter": "alice", "_capability": token });
        let params = json!({ "name": "read", "arguments": arguments });
        post(
            "/mcp/db/",
            "",
            &json!({ "jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params }),
        )
    };
    let (status, _) = Connection::tls(BROKER_PORT, &rig.tls)
        .await
        .exchange(&call("B"))
        .await;
    assert_eq!(status, 403, "the gate is not on");

    // Alternate between nginx and the broker, so that a change in the machine's load affects both.
    let (mut nginx, mut broker) = (Vec::new(), Vec::new());
    for _ in 0..ROUNDS {
        nginx.push(round(rig, NGINX_PORT, rig.nginx.0.id(), &call("A")).await);
        broker.push(round(rig, BROKER_PORT, rig.broker.0.id(), &call("A")).await);
    }
    assert!(
        rig.audit_bytes() > broker[0].calls * 100,
        "the audit log is not on"
    );

    println!(
        "tools/call, {CONNECTIONS} keep-alive connections, median of {ROUNDS} rounds of {ROUND:?}"
    );
    for (name, rounds) in [("nginx", &nginx), ("broker", &broker)] {
        let (rate, cpu) = (
            median(rounds.iter().map(|r| r.rate)),
            median(rounds.iter().map(|r| r.cpu_us)),
        );
        println!("  {name:<7} {rate:>7.0} requests/s {cpu:>6.1} µs of CPU each");
    }
    let pairs = || broker.iter().zip(&nginx);
    let cpu = median(pairs().map(|(ours, theirs)| ours.cpu_us / theirs.cpu_us));
    let rate = median(pairs().map(|(ours, theirs)| ours.rate / theirs.rate));
    verdict(
        format!("CPU  {cpu:.2} times nginx's (at most {MAX_CPU_RATIO})"),
        cpu <= MAX_CPU_RATIO,
    ) & verdict(
        format!("rate {rate:.2} times nginx's (at least {MIN_RATE_RATIO})"),
        rate >= MIN_RATE_RATIO,
    )
}

async fn round(rig: &Rig, port: u16, pid: u32, request: &[u8]) -> Round {
    let mut connections = Vec::new();
    for _ in 0..CONNECTIONS {
        connections.push(Connection::tls(port, &rig.tls).await);
    }
    let (cpu_before, began) = (rig::cpu_time(pid), Instant::now());
    let callers = connections.into_iter().map(|mut connection| {
        let request = request.to_vec();
        async move {
            let mut calls = 0;
            while began.elapsed() < ROUND {
                assert_eq!(
                    connection.exchange(&request).await,
                    (200, rig::REPLY.as_bytes())
                );
                calls += 1;
            }
            calls
        }
    });
    let calls: u64 = callers
        .collect::<tokio::task::JoinSet<_>>()
        .join_all()
        .await
        .iter()
        .sum();
    let cpu_us = (rig::cpu_time(pid) - cpu_before).as_secs_f64() * 1e6 / calls as f64;
    Round {
        calls,
        rate: calls as f64 / began.elapsed().as_secs_f64(),
        cpu_us,
    }
}

async fn first_byte(rig: &Rig) -> bool {
    let token = mint(rig, json!({ "tool": "llm", "op": "generate" })).await;
    let body =
        json!({ "model": "m", "messages": [{ "role": "user", "content": "x".repeat(4096) }] });
    let authorization = format!("authorization: Bearer {token}\r\n");
    let mut paths = [
        (
            Connection::plain(BACKEND_PORT).await,
            post("/v1/messages", "", &body),
            Vec::new(),
        ),
        (
            Connection::tls(BROKER_PORT, &rig.tls).await,
            post("/llm/v1/messages", &authorization, &body),
            Vec::new(),
        ),
    ];
    for _ in 0..FIRST_BYTE_SAMPLES {
        for (connection, request, times) in &mut paths {
            let began = Instant::now();
            assert_eq!(connection.exchange(request).await.0, 200);
            times.push((connection.first_byte - began).as_secs_f64() * 1e3);
        }
    }
    let [direct, brokered] = paths.map(|(_, _, times)| median(times.into_iter()));
    println!("/llm, first byte for a 4 KiB prompt, one connection, median of {FIRST_BYTE_SAMPLES}");
    println!("  direct, without TLS {direct:.3} ms; through the broker {brokered:.3} ms");
    let added = brokered - direct;
    verdict(
        format!("adds {added:.3} ms (under {MAX_ADDED_MS})"),
        added < MAX_ADDED_MS,
    )
}

async fn mint(rig: &Rig, wanted: serde_json::Value) -> String {
    let mut connection = Connection::tls(BROKER_PORT, &rig.tls).await;
    let (_, reply) = connection.exchange(&post("/request", "", &wanted)).await;
    let reply: serde_json::Value = serde_json::from_slice(reply).unwrap();
    reply["token"]
        .as_str()
        .unwrap_or_else(|| panic!("no token: {reply}"))
        .to_owned()
}

fn verdict(line: String, holds: bool) -> bool {
    println!("  {line}: {}", if holds { "met" } else { "MISSED" });
    holds
}

fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}
