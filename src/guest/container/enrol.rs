//! Enrols an agent with the broker, and renews the identity that the agent keeps on disk.

use std::fs::{self, File};
use std::path::PathBuf;

use anyhow::{Context, Result};

use super::client::{Client, ClientError};
use super::identity::{Identity, SigningRequest};
use crate::protocol::{Bootstrap, CertReply, EnrolRequest, Refusal, RenewRequest};
use crate::util::exit::BadInput;
use crate::util::{files, progress};

#[derive(Clone, clap::Args)]
pub struct IdentityStore {
    /// The file that holds the ticket, the broker's URL and the broker's CA certificate
    #[arg(long, value_name = "FILE", default_value = "/run/lever/bootstrap.json")]
    bootstrap: PathBuf,
    /// The directory for this agent's key and certificate [default: ~/.lever-id]
    #[arg(long, value_name = "DIR")]
    dir: Option<PathBuf>,
}

impl IdentityStore {
    /// Returns the saved identity if the broker accepts it. Otherwise enrols with the ticket.
    pub async fn ensure_identity(&self) -> Result<Identity> {
        let (bootstrap, dir) = (self.bootstrap()?, self.dir()?);
        // A ticket works only once. So take a lock against other processes, and check that the
        // identity can be saved before sending the ticket.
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
        let application = SigningRequest::new(&bootstrap.agent_cn)?;
        let request = EnrolRequest {
            ticket: bootstrap.ticket,
            csr: application.csr.clone(),
        };
        let client = Client::new(&bootstrap.broker_url, &bootstrap.broker_ca, None)?;
        let CertReply { cert } = client
            .post("/enrol", &request)
            .await
            .context("cannot enrol")?;
        let identity = application.into_identity(cert);
        identity.save(&dir)?;
        Ok(identity)
    }

    /// Returns a client with the saved identity, which the gateway keeps renewed. Enrols first if
    /// no identity is saved.
    pub async fn current_client(&self) -> Result<Client> {
        match self.saved_identity()? {
            Some(saved) => self.client(&saved),
            None => self.client(&self.ensure_identity().await?),
        }
    }

    /// Returns the saved identity, if its certificate names this agent.
    pub fn saved_identity(&self) -> Result<Option<Identity>> {
        match Identity::load(&self.dir()?)? {
            Some(saved) if saved.certificate_info()?.name == self.bootstrap()?.agent_cn => {
                Ok(Some(saved))
            }
            _ => Ok(None),
        }
    }

    /// Generates a new key, gets a certificate for it, and saves both.
    pub async fn renew(&self, current: &Identity) -> Result<Identity> {
        let application = SigningRequest::new(&current.certificate_info()?.name)?;
        let request = RenewRequest {
            csr: application.csr.clone(),
        };
        match self.client(current)?.post("/renew", &request).await {
            Ok(CertReply { cert }) => {
                let identity = application.into_identity(cert);
                // Only warn, so that a full disk does not cut the gateway off from the broker.
                if let Err(error) = identity.save(&self.dir()?) {
                    progress::warn(format_args!(
                        "the new certificate is only in memory: {error:#}"
                    ));
                }
                Ok(identity)
            }
            // The certificate has expired, or the CA has changed. Try to enrol again, because the
            // host may have provided a new ticket.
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
