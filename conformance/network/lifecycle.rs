//! The process's start and end, and its control socket.

use std::io::Write;
use std::os::unix::net::UnixStream;

use serde_json::json;

use crate::seal;
use crate::support::eventually;
use crate::support::host::{Host, process_field, process_ids};

/// An orphan stays a zombie if the machine's first process does not collect it.
fn has_ended(pid: u32) -> bool {
    process_field(pid, "State").is_none_or(|state| state == "Z")
}

fn only_child(host: &Host) -> u32 {
    let children = host.children();
    assert_eq!(children.len(), 1);
    children[0]
}

#[test]
fn the_process_and_its_child_exit_when_the_link_closes() {
    if !seal::enter() {
        return;
    }
    let (mut host, link) = Host::open();
    let child = only_child(&host);
    link.sender.close();
    eventually("both have ended", || {
        has_ended(host.process.id()) && has_ended(child)
    });
    assert_eq!(host.process.wait().unwrap().code(), Some(0));
}

#[test]
fn the_child_exits_when_the_process_is_killed() {
    if !seal::enter() {
        return;
    }
    let (mut host, _link) = Host::open();
    let child = only_child(&host);
    host.process.kill().unwrap();
    eventually("the child has ended", || has_ended(child));
}

#[test]
fn a_length_that_no_frame_can_have_ends_the_process() {
    if !seal::enter() {
        return;
    }
    let (mut host, link) = Host::open();
    link.sender.send_bytes(&[0xff; 64]).unwrap();
    eventually("the process has ended", || has_ended(host.process.id()));
    assert!(host.process.wait().unwrap().code().is_some(), "a signal");
    assert!(!host.log().contains("panicked"), "{}", host.log());
}

#[test]
fn neither_the_process_nor_its_child_is_root() {
    if !seal::enter() {
        return;
    }
    let (host, _link) = Host::open();
    let expected = process_ids().map(|id| Some(id.to_string()));
    for pid in [host.process.id(), only_child(&host)] {
        eventually("it has the ids that it was given", || {
            ["Uid", "Gid"].map(|name| process_field(pid, name)) == expected
        });
    }
}

#[test]
fn a_broken_control_client_changes_nothing_and_blocks_nobody() {
    if !seal::enter() {
        return;
    }
    let (host, link) = Host::start();
    let requests: [&[u8]; 4] = [
        b"",
        b"\xff\xfe\n",
        br#"{"set-rules": {"posture": "open""#,
        b"{\"set-rules\": {\"posture\": \"open\"}}\n",
    ];
    let _clients = requests.map(|request| {
        let mut client = UnixStream::connect(host.control_socket()).unwrap();
        client.write_all(request).unwrap();
        client
    });
    link.sync();
    let closed = json!({"posture": "closed", "ports": [], "exceptions": []});
    assert_eq!(host.status()["rules"], closed);
}
