//! TCP, between the guest's kernel and a real socket.

use std::io::ErrorKind::{ConnectionRefused, ConnectionReset, WouldBlock};
use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::time::Duration;

use socket2::SockRef;

use crate::seal;
use crate::support::far::INTERNET;
use crate::support::frames::{ACK, Packet, RST, SYN, guest_end};
use crate::support::guest::Guest;
use crate::support::host::Host;
use crate::support::namespace::ip;
use crate::support::servers::{
    accept, assert_carries, assert_connected, dialled_address, fill_queue, listen, next_read,
    with_limits,
};
use crate::support::{ALIAS, GUEST, LIMIT, QUIET, address, eventually, random_bytes};

/// Runs the check on new connections: in both families and inward, with each end first in turn.
/// Then requires that the process has forgotten them all.
fn for_each_connection(check: impl Fn(TcpStream, TcpStream)) {
    let (host, link) = Host::open();
    let guest = Guest::attach(link);
    let (web, sshd) = (
        host.far.run(|| listen(80)),
        guest.namespace.run(|| listen(22)),
    );
    let outward = |address| (guest.connect((address, 80).into()), accept(&web));
    let inward = || {
        (
            with_limits(TcpStream::connect(host.ssh).unwrap()),
            accept(&sshd),
        )
    };
    for server_first in [false, true] {
        for (client, server) in [outward(INTERNET[0]), outward(INTERNET[1]), inward()] {
            println!("{client:?}, server first: {server_first}");
            if server_first {
                check(server, client);
            } else {
                check(client, server);
            }
        }
    }
    eventually("no flow is left", || host.flows() == 0);
}

#[test]
fn data_arrives_whole_while_both_ends_send() {
    if !seal::enter() {
        return;
    }
    let (there, back) = (random_bytes(1, 3 << 20), random_bytes(2, 2 << 20));
    for_each_connection(|one, other| {
        std::thread::scope(|scope| {
            scope.spawn(|| assert_carries(&one, &other, &there));
            assert_carries(&other, &one, &back);
        });
    });
}

#[test]
fn a_half_closed_connection_still_carries_the_other_way() {
    if !seal::enter() {
        return;
    }
    let data = random_bytes(3, 1 << 20);
    for_each_connection(|closer, other| {
        assert_carries(&closer, &other, b"request");
        closer.shutdown(Shutdown::Write).unwrap();
        assert_eq!(next_read(&other), Ok(0));
        assert_carries(&other, &closer, &data);
        drop(other);
        assert_eq!(next_read(&closer), Ok(0));
    });
}

#[test]
fn data_that_is_sent_just_before_a_close_arrives() {
    if !seal::enter() {
        return;
    }
    let data = &random_bytes(4, 1 << 20);
    for_each_connection(|mut writer, mut reader| {
        // With both halves closed, the flow is over as soon as its buffers are empty.
        reader.shutdown(Shutdown::Write).unwrap();
        let mut arrived = Vec::new();
        std::thread::scope(|scope| {
            scope.spawn(move || writer.write_all(data).unwrap());
            std::thread::sleep(QUIET);
            reader.read_to_end(&mut arrived).unwrap();
        });
        assert!(arrived == *data, "{} bytes arrived", arrived.len());
    });
}

#[test]
fn a_reset_arrives_as_a_reset() {
    if !seal::enter() {
        return;
    }
    for_each_connection(|resetter, other| {
        assert_connected(&resetter, &other);
        let socket = SockRef::from(&resetter);
        socket.set_linger(Some(Duration::ZERO)).unwrap();
        drop(resetter);
        // An end of stream here would make a truncated transfer look complete.
        assert_eq!(next_read(&other), Err(ConnectionReset));
    });
}

#[test]
fn a_reader_that_pauses_stops_the_writer_and_loses_nothing() {
    if !seal::enter() {
        return;
    }
    let data = random_bytes(5, 48 << 20);
    for_each_connection(|mut writer, mut reader| {
        writer.set_write_timeout(Some(QUIET)).unwrap();
        let mut sent = 0;
        let error = loop {
            assert!(sent < data.len(), "the process buffers without limit");
            match writer.write(&data[sent..]) {
                Ok(length) => sent += length,
                Err(error) => break error,
            }
        };
        assert_eq!(error.kind(), WouldBlock);
        let mut arrived = vec![0; sent];
        reader.read_exact(&mut arrived).unwrap();
        assert!(arrived == data[..sent], "the data changed on its way");
        writer.set_write_timeout(Some(LIMIT)).unwrap();
        assert_connected(&writer, &reader);
    });
}

#[test]
fn the_alias_leads_to_an_allowed_port_of_the_hosts_loopback() {
    if !seal::enter() {
        return;
    }
    let (host, link) = Host::start();
    let guest = Guest::attach(link);
    let listener = listen(7001);
    for posture in ["closed", "open"] {
        host.set_rules(posture, &[7001]);
        for (alias, loopback) in ALIAS.into_iter().zip(["127.0.0.1", "::1"]) {
            let (client, server) = (guest.connect((alias, 7001).into()), accept(&listener));
            assert_eq!(dialled_address(&server), address(loopback));
            assert_connected(&client, &server);
        }
    }
    assert_eq!(host.counter("dialled"), 4);
}

#[test]
fn the_inward_port_leads_to_the_guests_ssh_server_before_there_are_rules() {
    if !seal::enter() {
        return;
    }
    let (host, link) = Host::start();
    let guest = Guest::attach(link);
    assert_eq!(host.status()["ssh_port"], host.ssh.port());

    // While the guest boots, a connection must end, so that the host can try again.
    let early = with_limits(TcpStream::connect(host.ssh).unwrap());
    assert!(matches!(next_read(&early), Ok(0) | Err(ConnectionReset)));

    let sshd = guest.namespace.run(|| listen(22));
    let connect = |_| {
        (
            with_limits(TcpStream::connect(host.ssh).unwrap()),
            accept(&sshd),
        )
    };
    for (client, server) in Vec::from_iter((0..8).map(connect)) {
        assert_eq!(dialled_address(&server), GUEST[0]);
        assert_connected(&server, &client);
    }
}

#[test]
fn a_dial_that_fails_never_gets_a_syn_ack() {
    if !seal::enter() {
        return;
    }
    let (host, link) = Host::start();
    host.set_rules("open", &[7001]);
    let unroutable = [address("192.0.2.9"), address("2001:db8:9::9")];
    ip("route add unreachable 192.0.2.9\nroute add unreachable 2001:db8:9::9");
    for address in [ALIAS, INTERNET, unroutable].concat() {
        let to = SocketAddr::from((address, 7001));
        link.send(&Packet::syn(guest_end(to, 40000), to).frame());
        let answer = link.wait_for(|packet| !packet.is_router_advertisement());
        let is_failure = answer.has_flags(RST) || answer.is_unreachable();
        assert!(is_failure, "{to}: {answer:?}");
    }
    assert_eq!(link.answers().len(), 0);
    assert_eq!(host.flows(), 0);

    let guest = Guest::attach(link);
    for address in [ALIAS, INTERNET].concat() {
        let error = guest.try_connect((address, 7001).into()).unwrap_err();
        assert_eq!(error.kind(), ConnectionRefused, "{address}");
    }
}

#[test]
fn the_syn_ack_waits_for_the_dial() {
    if !seal::enter() {
        return;
    }
    let (host, link) = Host::open();
    let listener = host.far.run(|| listen(80));
    let _queued = host.far.run(|| fill_queue(&listener));
    let to = SocketAddr::from((INTERNET[0], 80));
    let syn = Packet::syn(guest_end(to, 40000), to).frame();
    link.send(&syn);
    link.send(&syn);
    assert_eq!(link.answers().len(), 0);
    assert_eq!(host.counter("dialled"), 1, "a repeated SYN dials again");

    accept(&listener);
    let answer = link.wait_for(|packet| packet.has_flags(SYN | ACK));
    assert_eq!(answer.source(), to);
    assert_eq!(dialled_address(&accept(&listener)), INTERNET[0]);
}
