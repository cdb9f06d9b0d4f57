//! Saves an agent's latest output in its home, for `lever logs`.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;

use anyhow::Result;

use super::home_dir;
use crate::protocol::agents::OUTPUT_FILES;

const FILE_BYTES: u64 = 512 << 10;

#[derive(Default)]
pub struct OutputLog(Option<File>);

impl OutputLog {
    /// Errors are ignored, because the agent must go on when its disk is full.
    pub fn append(&mut self, bytes: &[u8]) {
        let _ = self.try_append(bytes);
    }

    fn try_append(&mut self, bytes: &[u8]) -> Result<()> {
        let home = home_dir()?;
        let [old, current] = OUTPUT_FILES.map(|name| home.join(name));
        let open = || {
            File::options()
                .append(true)
                .create(true)
                .custom_flags(libc::O_NONBLOCK)
                .open(&current)
        };
        let mut file = self.0.take().map_or_else(open, Ok)?;
        file.write_all(bytes)?;
        if file.metadata()?.len() < FILE_BYTES {
            self.0 = Some(file);
            return Ok(());
        }
        Ok(fs::rename(&current, old)?)
    }
}
