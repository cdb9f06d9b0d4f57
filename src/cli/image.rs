//! `lever image`: builds, lists and prunes the cached guest images.

use anyhow::Result;
use clap::Subcommand;

use super::TextOrJson;
use super::output::{print, print_json};
use crate::config::{self, BackendKind};
use crate::host::backend::{cache, image};
use crate::host::instance::agent_build;
use crate::util::exit::Exit;
use crate::util::{process, progress, text};

#[derive(Subcommand)]
pub enum ImageCommand {
    /// Build the Debian guest image, unless it is cached. Lever also does this on first use
    #[command(after_help = "Example:\n  lever image build --force")]
    Build {
        /// Rebuild the image with the latest packages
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

pub fn run(command: ImageCommand) -> Result<Exit> {
    process::catch_interrupts()?;
    match command {
        ImageCommand::Build { force, sudo } => {
            let sudo = if sudo {
                image::Sudo::IfNeeded
            } else {
                image::Sudo::Never
            };
            let entry = if force {
                image::rebuild(sudo)
            } else {
                image::ensure_with(sudo)
            }?;
            print(&entry.dir().display().to_string())?;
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
