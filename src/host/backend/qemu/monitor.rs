//! A client for QMP, QEMU's control protocol.

use std::io::{self, BufRead, BufReader, IoSlice};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use nix::errno::Errno;
use nix::sys::socket::{
    self, AddressFamily, ControlMessage, MsgFlags, SockFlag, SockType, UnixAddr, sendmsg,
};
use serde_json::{Value, json};

use crate::util::process::{STALL_LIMIT, interrupted};

/// A QMP connection. QEMU serves one at a time and other clients wait, so drop it promptly.
pub struct Monitor(BufReader<UnixStream>);

/// Connects to a QMP socket, with a timeout. Earlier attempts fill the listen queue of a QEMU that
/// hangs, and a plain `connect` would then block forever, even in `lever stop`.
pub fn connect(path: &Path) -> io::Result<UnixStream> {
    connect_within(path, STALL_LIMIT)
}

fn connect_within(path: &Path, limit: Duration) -> io::Result<UnixStream> {
    let address = UnixAddr::new(path)?;
    let socket = socket::socket(
        AddressFamily::Unix,
        SockType::Stream,
        SockFlag::SOCK_CLOEXEC,
        None,
    )?;
    let stream = UnixStream::from(socket);
    // Linux applies the send timeout to `connect` too.
    stream.set_write_timeout(Some(limit))?;
    loop {
        match socket::connect(stream.as_raw_fd(), &address) {
            Ok(()) => return Ok(stream),
            Err(Errno::EINTR) if !interrupted() => {}
            Err(Errno::EAGAIN) => {
                return Err(io::Error::new(
                    io::ErrorKind::TimedOut,
                    "QEMU does not answer",
                ));
            }
            Err(error) => return Err(error.into()),
        }
    }
}

impl Monitor {
    pub fn new(stream: UnixStream) -> Result<Self> {
        stream.set_read_timeout(Some(STALL_LIMIT))?;
        let mut monitor = Self(BufReader::new(stream));
        monitor.read()?;
        monitor.execute("qmp_capabilities", json!({}))?;
        Ok(monitor)
    }

    pub fn execute(&mut self, command: &str, arguments: Value) -> Result<Value> {
        self.execute_with(command, arguments, &[])
    }

    /// Like [`Self::execute`], but also sends file descriptors to QEMU.
    pub fn execute_with(
        &mut self,
        command: &str,
        arguments: Value,
        files: &[RawFd],
    ) -> Result<Value> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let id = format!(
            "{}-{}",
            std::process::id(),
            NEXT_ID.fetch_add(1, Ordering::Relaxed)
        );
        let request = json!({"execute": command, "arguments": arguments, "id": id});
        let line = format!("{request}\n");
        let rights =
            Vec::from_iter((!files.is_empty()).then_some(ControlMessage::ScmRights(files)));
        let socket = self.0.get_ref().as_raw_fd();
        sendmsg::<()>(
            socket,
            &[IoSlice::new(line.as_bytes())],
            &rights,
            MsgFlags::empty(),
            None,
        )
        .context("QEMU has exited")?;
        loop {
            let mut message = self.read()?;
            // Skip events, and any late reply to a client that has disconnected.
            if message["id"] != id {
                continue;
            }
            if let Some(error) = message.get("error") {
                bail!("QEMU refused `{command}`: {}", error["desc"]);
            }
            if let Some(value) = message.get_mut("return") {
                return Ok(value.take());
            }
        }
    }

    pub fn status(&mut self) -> Result<String> {
        Ok(self.execute("query-status", json!({}))?["status"]
            .as_str()
            .unwrap_or("unknown")
            .to_owned())
    }

    /// Resumes a guest that QEMU paused because the host's disk was full. The pause loses no data.
    pub fn resume_after_full_disk(&mut self) -> Result<()> {
        if self.status()? == "io-error" {
            self.execute("cont", json!({}))?;
        }
        Ok(())
    }

    pub fn uses_kvm(&mut self) -> Result<bool> {
        let kvm = self.execute("query-kvm", json!({}))?;
        kvm["enabled"]
            .as_bool()
            .with_context(|| format!("QEMU does not say whether it uses KVM: {kvm}"))
    }

    pub fn accel(&mut self) -> Result<String> {
        Ok(if self.uses_kvm()? { "kvm" } else { "tcg" }.to_owned())
    }

    /// Reads a property of the object at `path` in QEMU's object model.
    pub fn property(&mut self, path: &str, property: &str) -> Result<Value> {
        self.execute("qom-get", json!({"path": path, "property": property}))
    }

    /// Returns the name and the type of each child of the object at `path`.
    pub fn children(&mut self, path: &str) -> Result<Vec<(String, String)>> {
        #[derive(serde::Deserialize)]
        struct Property {
            name: String,
            r#type: String,
        }
        let listed = self.execute("qom-list", json!({"path": path}))?;
        let properties: Vec<Property> =
            serde_json::from_value(listed).with_context(|| format!("QEMU did not list {path}"))?;
        let as_child = |property: Property| {
            let kind = property.r#type.strip_prefix("child<")?.strip_suffix('>')?;
            Some((property.name, kind.to_owned()))
        };
        Ok(properties.into_iter().filter_map(as_child).collect())
    }

    /// Runs a command of the monitor that is meant for people, and returns what it printed.
    pub fn human_command(&mut self, line: &str) -> Result<String> {
        let printed = self.execute("human-monitor-command", json!({"command-line": line}))?;
        Ok(printed.as_str().unwrap_or_default().to_owned())
    }

    /// Returns the loopback port that QEMU's user network forwards to the guest's SSH server.
    pub fn forwarded_port(&mut self) -> Result<u16> {
        let table = self.human_command("info usernet")?;
        let row = table.lines().find(|row| row.contains("HOST_FORWARD"));
        let port = row
            .and_then(|row| row.split_whitespace().nth(3)?.parse().ok())
            .filter(|&port| port != 0);
        port.with_context(|| format!("QEMU lists no forwarded port: {table}"))
    }

    fn read(&mut self) -> Result<Value> {
        let mut line = String::new();
        ensure!(
            self.0
                .read_line(&mut line)
                .context("QEMU does not answer")?
                > 0,
            "QEMU has exited"
        );
        serde_json::from_str(&line).context("QEMU's monitor sent invalid JSON")
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::os::unix::net::UnixListener;

    use super::*;

    #[test]
    fn connecting_times_out_when_the_listen_queue_is_full() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("qmp.sock");
        let listener = UnixListener::bind(&path).unwrap();
        socket::listen(&listener, socket::Backlog::new(1).unwrap()).unwrap();
        let error = (0..10).find_map(|_| connect_within(&path, Duration::from_millis(50)).err());
        assert_eq!(error.unwrap().kind(), io::ErrorKind::TimedOut);
    }

    #[test]
    fn events_and_replies_to_other_clients_are_skipped() {
        let (client, mut qemu) = UnixStream::pair().unwrap();
        std::thread::spawn(move || {
            writeln!(qemu, "{}", json!({"QMP": {}})).unwrap();
            for line in BufReader::new(qemu.try_clone().unwrap()).lines() {
                let request: Value = serde_json::from_str(&line.unwrap()).unwrap();
                for message in [
                    json!({"event": "STOP"}),
                    json!({"return": {"enabled": true}, "id": "another"}),
                    json!({"return": {"enabled": false}, "id": request["id"]}),
                ] {
                    writeln!(qemu, "{message}").unwrap();
                }
            }
        });
        assert!(!Monitor::new(client).unwrap().uses_kvm().unwrap());
    }
}
