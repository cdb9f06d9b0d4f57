//! The process's limits, under many flows and a flood of SYNs.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use crate::seal;
use crate::support::far::{INTERNET, LAN};
use crate::support::frames::{Packet, guest_end};
use crate::support::guest::Guest;
use crate::support::host::{Host, process_field};
use crate::support::link::with_length;
use crate::support::servers::{
    accept, assert_carries, assert_connected, fill_queue, listen, with_limits,
};
use crate::support::{eventually, random_bytes};

const FLOWS: usize = 2000;
const BYTES_EACH_WAY: usize = 128 << 10;
const FLOOD_SYNS: u64 = 200_000;
const MAX_RESIDENT_KIB: u64 = 100 << 10;
const MAX_ANSWER_TIME: Duration = Duration::from_secs(5);

#[test]
#[ignore = "opens 2,000 flows; run `make test-network`"]
fn many_flows_and_a_syn_flood_leave_it_small_and_answering() {
    if !seal::enter() {
        return;
    }
    let (host, link) = Host::open();
    let guest = Guest::attach(link);
    let (web, sshd) = (
        host.far.run(|| listen(80)),
        guest.namespace.run(|| listen(22)),
    );
    let data = random_bytes(1, BYTES_EACH_WAY);
    let flows = Vec::from_iter((0..FLOWS).map(|index| {
        let client = guest.connect((INTERNET[index % 2], 80).into());
        let server = accept(&web);
        assert_carries(&client, &server, &data);
        assert_carries(&server, &client, &data);
        (client, server)
    }));
    assert_eq!(host.flows(), FLOWS as u64);
    println!("after {FLOWS} flows: {} KiB", peak_resident_kib(&host));

    // The guest leaves some flows unread during the flood, so that their windows close.
    let unread = || flows.iter().step_by(10);
    let backlog = random_bytes(2, 1 << 20);
    let sent = Vec::from_iter(unread().map(|(_, server)| {
        server.set_nonblocking(true).unwrap();
        let sent = (&*server).write(&backlog).unwrap();
        server.set_nonblocking(false).unwrap();
        sent
    }));

    let stalled = host.far.run(|| listen(81));
    let _queued = host.far.run(|| fill_queue(&stalled));
    let (syns, is_over) = (flood(), AtomicBool::new(false));
    let slowest = std::thread::scope(|scope| {
        let flooding = scope.spawn(|| {
            let started = Instant::now();
            // The deadline ends the flood if an assertion fails.
            let goes_on = |_: &_| !is_over.load(Relaxed) && started.elapsed().as_secs() < 120;
            for batch in syns.iter().cycle().take_while(goes_on) {
                guest.raw.send_bytes(batch).unwrap();
                std::thread::yield_now();
            }
        });
        let mut slowest = Duration::ZERO;
        loop {
            let started = Instant::now();
            let refused = host.counter("refused");
            let ssh = with_limits(TcpStream::connect(host.ssh).unwrap());
            assert_connected(&ssh, &accept(&sshd));
            slowest = slowest.max(started.elapsed());
            if refused >= FLOOD_SYNS {
                is_over.store(true, Relaxed);
                break slowest;
            }
            assert!(!flooding.is_finished(), "only {refused} SYNs were refused");
            std::thread::sleep(Duration::from_millis(100));
        }
    });
    let status = host.status();
    assert!(status["refusals"].to_string().contains("over-limit"));

    // The flood must not have displaced a flow.
    for ((client, _), sent) in unread().zip(sent) {
        let mut arrived = vec![0; sent];
        (&*client).read_exact(&mut arrived).unwrap();
        assert!(arrived == backlog[..sent], "the data changed on its way");
    }
    for (client, server) in &flows {
        assert_connected(client, server);
    }
    let peak = peak_resident_kib(&host);
    println!(
        "peak: {peak} KiB; slowest answer: {slowest:?}; flows: {}",
        status["flows"]
    );
    assert!(peak < MAX_RESIDENT_KIB, "{peak} KiB");
    assert!(slowest < MAX_ANSWER_TIME, "{slowest:?}");

    host.set_rules("closed", &[]);
    eventually("no flow is left", || host.flows() == 0);
}

/// Batches of SYNs, each from its own port. Half are forbidden, and half start a dial that hangs.
fn flood() -> Vec<Vec<u8>> {
    let targets = [INTERNET, LAN].concat();
    // The guest's kernel takes its own ports from above this range.
    let syns = Vec::from_iter((1024..32768).map(|port: u16| {
        let to = SocketAddr::from((targets[usize::from(port) % 4], 81));
        with_length(&Packet::syn(guest_end(to, port), to).frame())
    }));
    syns.chunks(256).map(<[_]>::concat).collect()
}

/// The child's other pages are the program's code, which the process's own figure already counts.
fn peak_resident_kib(host: &Host) -> u64 {
    let kib = |pid, name| process_field(pid, name).unwrap().parse::<u64>().unwrap();
    let children = host.children().into_iter();
    kib(host.process.id(), "VmHWM") + children.map(|pid| kib(pid, "RssAnon")).sum::<u64>()
}
