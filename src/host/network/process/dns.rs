//! Forwards a DNS query over UDP to the host's name servers. It reads only the query's id.

use std::io;
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::Duration;

use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::datagram::Association;
use super::gateway::{FlowKey, Gateway, Receiver};
use super::wire::build::{self, Quote, Unreachable};
use super::wire::parse::Packet;
use crate::policy::Protocol;

const MAX_QUERY_BYTES: usize = 1500;
/// The next server is asked too if the earlier ones have not answered within this time.
const NEXT_SERVER_DELAY: Duration = Duration::from_secs(1);
const ANSWER_LIMIT: Duration = Duration::from_secs(10);

/// A repeated query replaces the earlier one.
pub fn forward(gateway: &Rc<Gateway>, key: FlowKey, packet: &Packet) {
    let id = packet.payload.first_chunk();
    let Some(&id) = id.filter(|_| packet.payload.len() <= MAX_QUERY_BYTES) else {
        return;
    };
    let key = FlowKey {
        query: u16::from_be_bytes(id),
        ..key
    };
    let (own, query, quote) = (gateway.clone(), packet.payload.into(), Quote::of(packet));
    gateway.add_flow(key, Receiver::Query, async move {
        match timeout(ANSWER_LIMIT, first_answer(&own, query)).await {
            Ok(Some(answer)) => {
                own.output
                    .send(build::udp(key.remote_address(), key.guest, &answer))
            }
            Ok(None) => own.output.send(Some(quote.unreachable(Unreachable::Port))),
            Err(_) => {}
        }
    });
}

/// Returns `None` once every server has proved unreachable.
async fn first_answer(gateway: &Rc<Gateway>, query: Rc<[u8]>) -> Option<Vec<u8>> {
    let mut unasked = gateway.name_servers.borrow().clone().into_iter();
    let mut asked = JoinSet::new();
    loop {
        if let Some(server) = unasked.next() {
            asked.spawn_local(ask(gateway.clone(), server, query.clone()));
        }
        tokio::select! {
            ended = asked.join_next() => {
                if let Ok(Ok(answer)) = ended? {
                    return Some(answer);
                }
            }
            () = sleep(NEXT_SERVER_DELAY), if unasked.len() > 0 => {}
        }
    }
}

async fn ask(gateway: Rc<Gateway>, server: SocketAddr, query: Rc<[u8]>) -> io::Result<Vec<u8>> {
    let association = Association::open(server, Protocol::Udp)?;
    association.send_data(&query)?;
    association.receive(&gateway, <[u8]>::to_vec).await
}
