//! A new policy cuts the flows that it forbids, and only those.

use std::io::ErrorKind::ConnectionReset;
use std::net::{IpAddr, SocketAddr, TcpStream, UdpSocket};

use crate::seal;
use crate::support::far::INTERNET;
use crate::support::frames::{Packet, SYN, guest_end};
use crate::support::guest::Guest;
use crate::support::host::Host;
use crate::support::namespace::ip;
use crate::support::servers::{
    accept, assert_connected, fill_queue, listen, next_read, receive, with_limits,
};
use crate::support::{ALIAS, LIMIT, QUIET, eventually};

/// Both ends of a TCP flow and of a UDP flow to the far side, each of which has carried data.
struct Flows {
    tcp: [TcpStream; 2],
    client: UdpSocket,
    server: UdpSocket,
    /// The process's own socket for the UDP flow.
    relay: SocketAddr,
}

impl Flows {
    fn open(host: &Host, guest: &Guest, address: IpAddr, port: u16) -> Self {
        let to = SocketAddr::from((address, port));
        let (listener, server) = host
            .far
            .run(|| (listen(port), UdpSocket::bind(to).unwrap()));
        server.set_read_timeout(Some(LIMIT)).unwrap();
        let client = guest.udp(to);
        client.send(b"?").unwrap();
        let flows = Self {
            tcp: [guest.connect(to), accept(&listener)],
            relay: server.recv_from(&mut [0]).unwrap().1,
            client,
            server,
        };
        flows.assert_alive();
        flows
    }

    #[track_caller]
    fn assert_alive(&self) {
        assert_connected(&self.tcp[0], &self.tcp[1]);
        self.server.send_to(b"in", self.relay).unwrap();
        assert_eq!(receive(&self.client), b"in");
        self.client.send(b"out").unwrap();
        assert_eq!(receive(&self.server), b"out");
    }

    #[track_caller]
    fn assert_cut(&self) {
        assert_tcp_cut(&self.tcp);
        self.server.send_to(b"in", self.relay).unwrap();
        self.client.send(b"out").unwrap();
        for socket in [&self.client, &self.server] {
            socket.set_read_timeout(Some(QUIET)).unwrap();
            assert!(socket.recv(&mut [0]).is_err(), "{socket:?} received");
        }
    }
}

/// The guest is not told, because what it sends from now on is dropped like any forbidden packet.
#[track_caller]
fn assert_tcp_cut([client, server]: &[TcpStream; 2]) {
    assert_eq!(next_read(server), Err(ConnectionReset));
    client.set_read_timeout(Some(QUIET)).unwrap();
    assert!(
        next_read(client).is_err(),
        "the stream ended as if complete"
    );
}

#[test]
fn new_rules_cut_the_flows_that_they_forbid() {
    if !seal::enter() {
        return;
    }
    let (host, link) = Host::start();
    let guest = Guest::attach(link);
    host.set_rules("open", &[7001, 7002]);
    let outward = INTERNET.map(|address| Flows::open(&host, &guest, address, 80));
    let [kept, removed] = [7001, 7002].map(|port| {
        let listener = listen(port);
        [guest.connect((ALIAS[0], port).into()), accept(&listener)]
    });
    let sshd = guest.namespace.run(|| listen(22));
    let ssh = [
        with_limits(TcpStream::connect(host.ssh).unwrap()),
        accept(&sshd),
    ];

    assert_eq!(host.set_rules("open", &[7001])["counters"]["cut"], 1);
    assert_tcp_cut(&removed);
    outward.iter().for_each(Flows::assert_alive);

    assert_eq!(host.set_rules("closed", &[7001])["counters"]["cut"], 5);
    outward.iter().for_each(Flows::assert_cut);
    assert_connected(&kept[0], &kept[1]);
    assert_connected(&ssh[0], &ssh[1]);
}

#[test]
fn new_rules_stop_a_dial_that_is_under_way() {
    if !seal::enter() {
        return;
    }
    let (host, link) = Host::open();
    let listener = host.far.run(|| listen(80));
    let _queued = host.far.run(|| fill_queue(&listener));
    let to = SocketAddr::from((INTERNET[0], 80));
    link.send(&Packet::syn(guest_end(to, 40000), to).frame());
    link.sync();
    assert_eq!(host.flows(), 1);
    assert_eq!(host.set_rules("closed", &[])["flows"], 0);

    // The host would have repeated its SYN after one second, and the queue now has room.
    accept(&listener);
    std::thread::sleep(QUIET * 5);
    listener.set_nonblocking(true).unwrap();
    assert!(listener.accept().is_err(), "the dial went on");
    assert!(!link.sync().iter().any(|packet| packet.has_flags(SYN)));
}

#[test]
fn a_network_that_the_host_joins_is_closed_until_the_host_leaves_it() {
    if !seal::enter() {
        return;
    }
    let (host, link) = Host::open();
    let guest = Guest::attach(link);
    let [v4, v6] = INTERNET.map(|address| Flows::open(&host, &guest, address, 80));
    // These routes keep the far side reachable, so that only the process can end the flows.
    ip("route add 203.0.113.7 via 198.51.100.2\nroute add 2001:db8:5::7 via 2001:db8:1::2");
    let on_link = || host.status()["on_link"].to_string();

    // Nothing asks the process for its status meanwhile, so it has to notice by itself.
    ip("address add 203.0.113.1/24 dev lan");
    v4.assert_cut();
    v6.assert_alive();
    ip("address add 2001:db8:5::1/64 dev lan nodad");
    v6.assert_cut();
    assert_eq!(host.counter("cut"), 4);
    assert!(on_link().contains("203.0.113.0/24"), "{}", on_link());

    ip("address del 203.0.113.1/24 dev lan");
    eventually("the process has left the network", || {
        !on_link().contains("203.0.113.0/24")
    });
    Flows::open(&host, &guest, INTERNET[0], 81);
}
