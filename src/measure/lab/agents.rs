//! Starts the lab's agents, with the same code as `lever up` and `lever worker start`.

use anyhow::Result;

use super::Lab;
use crate::host::agents::CommandStart;
use crate::measure::under_test::JailUnderTest;
use crate::protocol::control::HomePolicy;

impl Lab {
    /// Call this before anything that may start an agent, including a request to the broker. It
    /// builds the agents' image, and makes the next reset remove the agents.
    pub fn prepare_for_agents(&mut self) -> Result<()> {
        self.require_broker()?;
        self.dirty.agents = true;
        self.client()?.ensure_image()
    }

    /// Starts the manager, or the worker of this name.
    pub fn start_agent(&mut self, name: &str) -> Result<()> {
        self.dirty.agents = true;
        if name == "manager" {
            return self
                .jail
                .start_manager(HomePolicy::Keep, CommandStart::AtOnce)
                .map(drop);
        }
        let lock = self.jail.lock_running()?;
        self.jail.start_worker(&lock, name, None).map(drop)
    }
}
