//! Builds one file in a temporary VM, for a host that cannot build it itself.

use std::fs;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use cap_std::fs::OpenOptions;
use serde_json::json;

use super::cleanup::CleanupProcess;
use super::{Jail, cleanup};
use crate::config::{self, BackendKind, yaml};
use crate::host::backend::BootOptions;
use crate::host::tree::Tree;
use crate::util::{crypto, files, progress};

const LIMIT: Duration = Duration::from_secs(2 * 3600);

/// The VM has no firewall, so it gets nothing from the host except `files`.
pub struct Job<'a> {
    pub label: &'a str,
    /// The path and text of each file in `/lever`.
    pub files: &'a [(&'a str, &'a str)],
    /// Runs as root, and leaves the product in `/lever`.
    pub script: &'a str,
    pub product: &'a str,
}

impl Job<'_> {
    /// Saves the product in `into`.
    pub fn run(&self, backend: BackendKind, into: &Path) -> Result<()> {
        let dir = cleanup::temporary_dir()?;
        let _cleanup = CleanupProcess::spawn(&dir)?;
        let tree = dir.join("source");
        for (name, text) in self.files {
            let path = tree.join(name);
            files::private_dir(path.parent().expect("the path is inside the tree"))?;
            fs::write(&path, text).with_context(|| format!("cannot write {}", path.display()))?;
        }
        config::give_to_unprivileged_owner(&tree)?;
        // With this directory present, Lima uses it as its home, and ignores the user's global config.
        files::private_dir(&dir.join(config::STATE_DIR).join("lima"))?;
        let cpus = std::thread::available_parallelism().map_or(2, |count| count.get().min(4));
        let name = format!("build-{}", crypto::random_hex::<3>());
        let instance = json!({"name": name, "backend": backend, "tree": "source", "cpus": cpus, "memory": "4GiB"});
        files::write_synced(
            &dir.join(config::FILE_NAME),
            yaml::to_string(&instance)?.as_bytes(),
        )?;

        let jail = Jail::open(&config::load(Some(&dir))?, BootOptions::temporary())?;
        jail.backend.start()?;
        progress::step(self.label, || {
            Ok::<_, anyhow::Error>(jail.root_shell(self.script, false)?.run(LIMIT)?)
        })?;
        let product = self.product;
        let built = Tree::open(&tree)?.open_file(product.as_ref(), OpenOptions::new().read(true));
        let mut built = built.with_context(|| format!("the build left no {product}"))?;
        let mut saved = fs::File::options()
            .write(true)
            .create_new(true)
            .mode(0o755)
            .open(into.join(product))?;
        std::io::copy(&mut built, &mut saved).with_context(|| format!("cannot save {product}"))?;
        Ok(())
    }
}
