//! Works out what an agent's container is made from.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};

use super::mounts;
use crate::config::{self, Agent, LlmAuth};
use crate::host::copy;
use crate::host::instance::Jail;
use crate::protocol::agents::{Launch, UserSettings};
use crate::protocol::control::ContainerSpec;

impl Jail {
    pub(super) fn container_spec(&self, agent: &Agent) -> Result<ContainerSpec> {
        let config = &self.config;
        let as_worker = config
            .workers
            .iter()
            .find(|worker| worker.agent.name == agent.name);
        let (mounts, workers) = match as_worker {
            Some(worker) => (mounts::of_worker(&worker.dir), &[][..]),
            None => (
                mounts::of_manager(&config.manager.read_only),
                &config.workers[..],
            ),
        };
        let credential_file = config.manager.credential_file.as_deref();
        let oauth_token = credential_file.map(config::read_secret).transpose()?;
        let settings = &agent.settings;
        let model = settings
            .model
            .iter()
            .map(|model| ("ANTHROPIC_MODEL".to_owned(), model.clone()));
        let launch = Launch {
            version: Launch::VERSION,
            agent: agent.name.to_string(),
            workers: workers
                .iter()
                .map(|worker| worker.agent.name.to_string())
                .collect(),
            command: agent.command.clone(),
            tools: config
                .broker
                .tools
                .iter()
                .map(|tool| tool.name.clone())
                .collect(),
            proxied: config.broker.llm_auth == LlmAuth::ApiKey,
            mounts,
            env: settings.env.clone().into_iter().chain(model).collect(),
            setup: settings.setup.clone(),
            instructions: settings
                .instructions_file
                .as_deref()
                .map(read_text)
                .transpose()?,
        };
        Ok(ContainerSpec {
            image: self.image_of(agent)?,
            limits: settings.limits,
            launch,
            oauth_token,
            kvm: as_worker.is_none() && config.resources.nested_virt,
            broker_port: config.broker.jail_port.get(),
        })
    }

    /// An agent in the user's own image on a live tree gets nothing, as its image decides.
    pub(super) fn user_settings(&self, agent: &Agent) -> UserSettings {
        // Git reads the config of the repository that it runs in, so it never runs in a live tree.
        let git = match self.config.live_tree() {
            None => copy::git_in(&self.config.tree),
            Some(_) if agent.uses_ready_image() => copy::git_in(Path::new("/")),
            Some(_) => return UserSettings::default(),
        };
        let setting = |key, default: &str| {
            let found = git.find(&["config", "--get", key]).ok().flatten();
            found
                .filter(|text| !text.is_empty())
                .unwrap_or(default.to_owned())
        };
        UserSettings {
            git_identity: Some((
                setting("user.name", "Lever agent"),
                setting("user.email", "agent@localhost"),
            )),
            time_zone: jiff::tz::TimeZone::system().iana_name().map(str::to_owned),
        }
    }
}

pub(super) fn read_text(path: &Path) -> Result<String> {
    fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))
}
