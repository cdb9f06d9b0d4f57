//! QMP, QEMU's control protocol.

use std::io::{BufRead, BufReader, IoSlice};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixStream;

use anyhow::{Context, Result, bail, ensure};
use nix::sys::socket::{ControlMessage, MsgFlags, sendmsg};
use serde_json::{Value, json};

/// QEMU serves one connection at a time, so hold this briefly.
pub struct Monitor(BufReader<UnixStream>);

impl Monitor {
    pub fn new(stream: UnixStream) -> Result<Self> {
        stream.set_read_timeout(Some(crate::util::process::STALL_LIMIT))?;
        let mut monitor = Self(BufReader::new(stream));
        monitor.read()?;
        monitor.execute("qmp_capabilities", json!({}))?;
        Ok(monitor)
    }

    pub fn execute(&mut self, command: &str, arguments: Value) -> Result<Value> {
        self.execute_with(command, arguments, &[])
    }

    pub fn execute_with(
        &mut self,
        command: &str,
        arguments: Value,
        files: &[RawFd],
    ) -> Result<Value> {
        let line = format!("{}\n", json!({"execute": command, "arguments": arguments}));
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

    /// QEMU pauses a guest whose disk cannot grow, and loses nothing.
    pub fn resume_after_full_disk(&mut self) -> Result<()> {
        if self.status()? == "io-error" {
            self.execute("cont", json!({}))?;
        }
        Ok(())
    }

    pub fn accel(&mut self) -> Result<String> {
        let kvm = self.execute("query-kvm", json!({}))?;
        match kvm["enabled"].as_bool() {
            Some(enabled) => Ok(if enabled { "kvm" } else { "tcg" }.to_owned()),
            None => bail!("QEMU does not say whether it uses KVM: {kvm}"),
        }
    }

    /// The loopback port that the kernel gave to the one forward, the guest's SSH.
    pub fn forwarded_port(&mut self) -> Result<u16> {
        let table = self.execute(
            "human-monitor-command",
            json!({"command-line": "info usernet"}),
        )?;
        let row = table
            .as_str()
            .and_then(|table| table.lines().find(|row| row.contains("HOST_FORWARD")));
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
        serde_json::from_str(&line).context("QEMU's monitor sent no JSON")
    }
}
