//! Answers Lever's requests on the control socket, which only the instance's owner can open.

use std::io;
use std::rc::Rc;

use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio::time::{sleep, timeout};

use super::gateway::Gateway;
use crate::host::network::messages::Request;
use crate::util::process::STALL_LIMIT;

const MAX_REQUEST_BYTES: u64 = 1 << 20;

pub async fn serve(gateway: Rc<Gateway>, listener: UnixListener) -> io::Result<()> {
    loop {
        let Ok((client, _)) = listener.accept().await else {
            sleep(super::ACCEPT_RETRY).await;
            continue;
        };
        tokio::task::spawn_local(timeout(STALL_LIMIT, answer(gateway.clone(), client)));
    }
}

async fn answer(gateway: Rc<Gateway>, mut client: UnixStream) -> io::Result<()> {
    let mut line = String::new();
    let mut reader = BufReader::new((&mut client).take(MAX_REQUEST_BYTES));
    reader.read_line(&mut line).await?;
    if let Request::SetRules(rules) = serde_json::from_str(&line)? {
        gateway.set_rules(rules);
        // Let the tasks of the flows that were cut close their sockets.
        tokio::task::yield_now().await;
    }
    let reply = serde_json::to_string(&gateway.status())? + "\n";
    client.write_all(reply.as_bytes()).await
}
