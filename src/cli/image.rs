//! `lever image`: builds, lists and prunes the cached guest images.

use anyhow::{Result, ensure};
use clap::{Subcommand, ValueEnum};

use super::TextOrJson;
use super::output::{print, print_json};
use crate::config::{self, BackendKind};
use crate::host::backend::{cache, image};
use crate::host::instance::agent_build;
use crate::util::exit::Exit;
use crate::util::{process, progress, text};

#[derive(Subcommand)]
pub enum ImageCommand {
    /// Build the guest image and the ready agent image, unless they are cached. Lever also does this
    /// on first use
    #[command(after_help = "Example:\n  lever image build --force")]
    Build {
        /// Build only this image
        #[arg(long, value_enum)]
        only: Option<Kind>,
        /// Rebuild with the latest packages
        #[arg(long)]
        force: bool,
        /// Run mmdebstrap with sudo if this user cannot create user namespaces
        #[arg(long)]
        sudo: bool,
    },
    /// On a Mac, build the Linux lever-agent in a throwaway VM, unless it is already built. Lever
    /// also does this on first use
    #[command(after_help = "Example:\n  lever image agent --backend lima")]
    Agent {
        /// The backend that runs the VM [default: orbstack if installed, else lima]
        #[arg(long, value_enum, ignore_case = true)]
        backend: Option<BackendKind>,
    },
    /// List the cached images, boot snapshots and lever-agent builds
    #[command(after_help = "Example:\n  lever image list")]
    List {
        /// The output format
        #[arg(long, value_enum, default_value = "text")]
        format: TextOrJson,
    },
    /// Remove the cache entries that this version of Lever does not use. Instances keep their own
    /// disks
    #[command(after_help = "Example:\n  lever image prune --all")]
    Prune {
        /// Empty the whole cache, including the current image
        #[arg(long)]
        all: bool,
    },
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Kind {
    /// The VM's own system
    Guest,
    /// The agents' image, with Claude Code
    Ready,
}

pub fn run(command: ImageCommand) -> Result<Exit> {
    process::catch_interrupts()?;
    match command {
        ImageCommand::Build { only, force, sudo } => {
            let sudo = if sudo {
                image::Sudo::IfNeeded
            } else {
                image::Sudo::Never
            };
            let first = if cfg!(target_os = "linux") {
                Kind::Guest
            } else {
                Kind::Ready
            };
            let built = only.unwrap_or(first);
            print(&build(built, force, sudo)?.dir().display().to_string())?;
            // A host that only measures may have no way to npm, and does not need this image.
            if only.is_none()
                && built == Kind::Guest
                && let Err(error) = build(Kind::Ready, force, sudo)
            {
                ensure!(!process::interrupted(), error);
                progress::warn(format_args!(
                    "there is no new ready image for agents: {error:#}"
                ));
            }
        }
        ImageCommand::Agent { backend } => {
            let program = agent_build::ensure(backend.unwrap_or_else(config::default_backend))?;
            print(&program.display().to_string())?;
        }
        ImageCommand::List {
            format: TextOrJson::Json,
        } => print_json(&cache::list()?)?,
        ImageCommand::List {
            format: TextOrJson::Text,
        } => print_entries(&cache::list()?, "The cache is empty.")?,
        ImageCommand::Prune { all } => print_entries(
            &image::prune(all, &agent_build::cache_entry()?)?,
            "There is nothing to remove.",
        )?,
    }
    Ok(Exit::Ok)
}

fn build(kind: Kind, force: bool, sudo: image::Sudo) -> Result<cache::CacheEntry> {
    match (kind, force) {
        (Kind::Guest, false) => image::ensure_with(sudo),
        (Kind::Guest, true) => image::rebuild(sudo),
        (Kind::Ready, false) => image::ready::ensure(config::default_backend(), sudo),
        (Kind::Ready, true) => image::ready::rebuild(config::default_backend(), sudo),
    }
}

fn print_entries(entries: &[cache::Listed], if_none: &str) -> Result<()> {
    if entries.is_empty() {
        progress::say(if_none);
        return Ok(());
    }
    print(&String::from_iter(entries.iter().map(|entry| {
        let built = entry.built_at.map_or("unfinished".to_owned(), |time| {
            time.strftime("%F").to_string()
        });
        format!(
            "{:>5} MiB  {built}  {}\n",
            entry.bytes >> 20,
            text::one_line(&entry.path.display().to_string())
        )
    })))
}
