//! Getting and renewing the identity that an agent keeps on disk.

use std::fs::{self, File};
use std::path::PathBuf;

use anyhow::{Context, Result};

use super::client::{Client, ClientError};
use super::identity::{Application, Identity};
use crate::protocol::{Bootstrap, CertReply, EnrolRequest, Refusal, RenewRequest};
use crate::util::exit::BadInput;
use crate::util::{files, progress};

#[derive(Clone, clap::Args)]
pub struct Home {
    /// The file with the ticket, and the broker's URL and CA
    #[arg(long, value_name = "FILE", default_value = "/run/lever/bootstrap.json")]
    bootstrap: PathBuf,
    /// Where this agent's key and certificate are kept [default: ~/.lever-id]
    #[arg(long, value_name = "DIR")]
    dir: Option<PathBuf>,
}

impl Home {
    /// The saved identity if the broker accepts it, and otherwise a new one for the ticket.
    pub async fn ensure_identity(&self) -> Result<Identity> {
        let (bootstrap, dir) = (self.bootstrap()?, self.dir()?);
        // A ticket works once, so nothing is sent until the result can be saved, and by one process only.
        files::private_dir(&dir)?;
        let lock = File::create(dir.join("lock"))
            .with_context(|| format!("cannot write in {}", dir.display()))?;
        lock.lock()
            .with_context(|| format!("cannot lock {}", dir.display()))?;
        if let Some(saved) = self.saved_identity()? {
            match self.client(&saved)?.send("GET", "/tools", &[], "").await {
                Ok(reply) => {
                    return Refusal::parse(&reply.body)
                        .map_or(Ok(saved), |refusal| Err(refusal.into()));
                }
                Err(ClientError::Tls(_)) => {}
                Err(error) => return Err(error.into()),
            }
        }
        let room = files::write_synced(&dir.join("room"), &[0; 8192]);
        room.and_then(|()| Ok(fs::remove_file(dir.join("room"))?))
            .context("the ticket is not spent")?;
        let application = Application::new(&bootstrap.agent_cn)?;
        let request = EnrolRequest {
            ticket: bootstrap.ticket,
            csr: application.csr.clone(),
        };
        let client = Client::new(&bootstrap.broker_url, &bootstrap.broker_ca, None)?;
        let CertReply { cert } = client
            .post("/enrol", &request)
            .await
            .context("cannot enrol")?;
        let identity = application.granted(cert);
        identity.save(&dir)?;
        Ok(identity)
    }

    /// A client with the identity on disk, which the gateway renews. Enrols if there is none.
    pub async fn current_client(&self) -> Result<Client> {
        match self.saved_identity()? {
            Some(saved) => self.client(&saved),
            None => self.client(&self.ensure_identity().await?),
        }
    }

    /// The saved identity, if it is this agent's.
    pub fn saved_identity(&self) -> Result<Option<Identity>> {
        match Identity::load(&self.dir()?)? {
            Some(saved) if saved.particulars()?.name == self.bootstrap()?.agent_cn => {
                Ok(Some(saved))
            }
            _ => Ok(None),
        }
    }

    /// Replaces the identity with one for a new key.
    pub async fn renew(&self, current: &Identity) -> Result<Identity> {
        let application = Application::new(&current.particulars()?.name)?;
        let request = RenewRequest {
            csr: application.csr.clone(),
        };
        match self.client(current)?.post("/renew", &request).await {
            Ok(CertReply { cert }) => {
                let identity = application.granted(cert);
                // The gateway must not lose the broker to a full disk.
                if let Err(error) = identity.save(&self.dir()?) {
                    progress::warn(format_args!(
                        "the new certificate is only in memory: {error:#}"
                    ));
                }
                Ok(identity)
            }
            // The certificate has lapsed, or the CA is new. The host may have left another ticket.
            Err(error) if matches!(error.downcast_ref(), Some(ClientError::Tls(_))) => {
                self.ensure_identity().await
            }
            Err(error) => Err(error),
        }
    }

    pub fn client(&self, identity: &Identity) -> Result<Client> {
        let bootstrap = self.bootstrap()?;
        Client::new(&bootstrap.broker_url, &bootstrap.broker_ca, Some(identity))
    }

    fn bootstrap(&self) -> Result<Bootstrap> {
        let read =
            || -> Result<Bootstrap> { Ok(serde_json::from_slice(&fs::read(&self.bootstrap)?)?) };
        read().map_err(|error| {
            let path = self.bootstrap.display();
            BadInput::new(format!(
                "cannot read {path} ({error}); name the agent's bootstrap.json with --bootstrap"
            ))
            .into()
        })
    }

    pub fn dir(&self) -> Result<PathBuf> {
        let default = || Some(std::env::home_dir()?.join(".lever-id"));
        self.dir
            .clone()
            .or_else(default)
            .context("there is no home directory; pass --dir")
    }
}
