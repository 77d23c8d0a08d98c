//! Who may log in, and how each proves it.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, LazyLock};

use futures::{SinkExt, StreamExt};
use pgwire::api::auth::sasl::scram::{SCRAM_ITERATIONS, ScramServerAuth, gen_salted_password};
use pgwire::api::auth::sasl::{SCRAM_SHA_256_METHOD, SCRAM_SHA_256_PLUS_METHOD};
use pgwire::api::{ClientInfo, PgWireConnectionState};
use pgwire::error::PgWireError;
use pgwire::messages::startup::{Authentication, PasswordMessageFamily};
use pgwire::messages::{PgWireBackendMessage as Backend, PgWireFrontendMessage as Frontend};
use pgwire::tokio::server::MaybeTls;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use tokio_rustls::TlsAcceptor;
use tracing::warn;

use super::roles::Roles;
use super::{Socket, binding, broken};
use crate::backend::scram::Verifier;
use crate::config::{Applicant, CONTROL_USER, Config, Method, ScramKeys, Tls, User};
use crate::error::{Error, Result, code};
use crate::net::tls::{common_name, towards_clients};
use crate::wire::tag;

/// A reload replaces it whole.
pub struct Logins {
    pub(super) config: Arc<Config>,
    pub(super) tls: Option<TlsAcceptor>,
    scram: ScramServerAuth,
    users: HashMap<String, (Arc<User>, Option<Verifier>)>,
}

fn acceptor(tls: &Tls, scram: &mut ScramServerAuth) -> Result<TlsAcceptor, Box<dyn std::error::Error>> {
    let (config, pem) = (towards_clients(tls)?, std::fs::read(&tls.certificate)?);
    if !binding::is_possible(&CertificateDer::from_pem_slice(&pem)?) {
        warn!("channel binding is off: it isn't supported for this certificate's kind of signature");
    } else if let Err(cause) = scram.configure_certificate(&pem) {
        warn!("channel binding is off for this certificate: {cause}");
    }
    Ok(TlsAcceptor::from(Arc::new(config)))
}

/// Gives an unknown name a steady salt, so that it looks like a known one.
fn salt(name: &str) -> Vec<u8> {
    static SALTS: LazyLock<RandomState> = LazyLock::new(RandomState::new);
    [0, 1].into_iter().flat_map(|half: u8| SALTS.hash_one((half, name)).to_be_bytes()).collect()
}

fn wrong_password(name: &str) -> Error {
    Error::new(code::INVALID_PASSWORD, format!("password authentication failed for user \"{name}\""))
}

/// The handshake has checked the certificate against `client_ca`.
fn certified_name(socket: &Socket) -> Option<String> {
    let MaybeTls::Tls(stream) = socket.get_ref() else { return None };
    common_name(stream.get_ref().1.peer_certificates()?.first()?)
}

impl Logins {
    pub fn new(config: &Arc<Config>) -> Result<Self> {
        let mut scram = ScramServerAuth::new();
        let tls = config.tls.as_ref().map(|tls| {
            acceptor(tls, &mut scram).map_err(|cause| {
                let (certificate, key) = (tls.certificate.display(), tls.key.display());
                Error::new(code::CONFIG_FILE, format!("cannot use certificate {certificate} with key {key}: {cause}"))
            })
        });
        let tls = tls.transpose()?;
        let user = |user: &User| {
            let salt = salt(&user.name);
            let salted =
                user.password.as_ref().map(|password| gen_salted_password(password.expose(), &salt, SCRAM_ITERATIONS));
            let secret = salted.map(|salted| Verifier::new(salt, &salted));
            (user.name.clone(), (Arc::new(user.clone()), secret))
        };
        Ok(Self { config: Arc::clone(config), tls, scram, users: config.users.iter().map(user).collect() })
    }

    pub(super) async fn authenticate(
        &self,
        socket: &mut Socket,
        applicant: &Applicant<'_>,
        roles: &Roles,
    ) -> Result<Arc<User>> {
        let (name, method) = (applicant.user, applicant.method(&self.config.access));
        let denied = |message: String| Err(Error::new(code::INVALID_AUTHORIZATION, message));
        if method == Method::Reject {
            let from = applicant.address.map_or_else(|| "the Unix socket".to_owned(), |own| own.to_string());
            let (database, tls) = (applicant.database, if applicant.is_encrypted { "with" } else { "without" });
            return denied(format!(
                "no access rule lets user \"{name}\" into database \"{database}\" from {from}, {tls} TLS"
            ));
        }
        if method.needs_certificate() && certified_name(socket).as_deref() != Some(name) {
            return denied(format!("certificate authentication failed for user \"{name}\""));
        }
        match self.users.get(name) {
            None if name == CONTROL_USER => {
                let salted = gen_salted_password(roles.control_password().expose(), &salt(name), SCRAM_ITERATIONS);
                self.check_password(socket, name, &Verifier::new(salt(name), &salted)).await?;
                Ok(Arc::new(self.config.control_user()))
            }
            Some((user, Some(secret))) if method != Method::Certificate => {
                self.check_password(socket, name, secret).await.map(|_| Arc::clone(user))
            }
            Some((user, _)) => Ok(Arc::clone(user)),
            // The machines need its password, whatever the rule says.
            None => self.authenticate_role(socket, name, roles).await,
        }
    }

    async fn authenticate_role(&self, socket: &mut Socket, name: &str, roles: &Roles) -> Result<Arc<User>> {
        let stored = if self.config.database_user.is_some() { roles.look_up(name).await? } else { None };
        let stored = stored.and_then(|(oid, verifier)| Some((oid, Verifier::read(&verifier)?)));
        let Some((oid, secret)) = stored else {
            let unknowable = Verifier::new(salt(name), &rand::random::<[u8; 32]>());
            return self.check_password(socket, name, &unknowable).await.and(Err(wrong_password(name)));
        };
        let keys = self.check_password(socket, name, &secret).await?.ok_or_else(|| wrong_password(name))?;
        let user = self.config.user_of_role(&roles.admit(name, oid, keys).await?);
        user.map(Arc::new).ok_or_else(|| wrong_password(name))
    }

    /// Gives the client's keys.
    async fn check_password(&self, socket: &mut Socket, name: &str, secret: &Verifier) -> Result<Option<ScramKeys>> {
        let mut scram = self.scram.clone();
        scram.set_channel_binding_supported(socket.is_secure());
        let bound = scram.supports_channel_binding().then_some(SCRAM_SHA_256_PLUS_METHOD);
        let methods = bound.into_iter().chain([SCRAM_SHA_256_METHOD]);
        socket.set_state(PgWireConnectionState::AuthenticationInProgress);
        let first = exchange(socket, Authentication::SASL(methods.map(str::to_owned).collect())).await?;
        let first = first.into_sasl_initial_response().map_err(broken)?.data.unwrap_or_default();
        let (challenge, scram) = scram.on_client_first_message_with_secret(&first, secret.secret()).map_err(broken)?;
        let proof = exchange(socket, Authentication::SASLContinue(challenge.clone().into())).await?;
        let proof = proof.into_sasl_response().map_err(broken)?;
        let signature = scram.on_client_final_message(&proof.data).map_err(|cause| match cause {
            PgWireError::InvalidPassword(_) => wrong_password(name),
            other => broken(other),
        })?;
        socket.send(Backend::Authentication(Authentication::SASLFinal(signature.into()))).await.map_err(broken)?;
        Ok(secret.recover_keys(&first, &challenge, &proof.data))
    }
}

async fn exchange(socket: &mut Socket, challenge: Authentication) -> Result<PasswordMessageFamily> {
    /// pgwire would buffer any message of up to a gigabyte, for a client that has proved nothing.
    const MAX_ANSWER: u32 = 10_000;
    socket.send(Backend::Authentication(challenge)).await.map_err(broken)?;
    while socket.read_buffer().len() < 5 {
        let byte = tokio::io::AsyncReadExt::read_u8(socket.get_mut()).await.map_err(broken)?;
        socket.read_buffer_mut().extend_from_slice(&[byte]);
    }
    let mut header = crate::wire::Reader(socket.read_buffer());
    if header.u8()? != tag::PASSWORD || header.u32()? > MAX_ANSWER {
        return Err(broken("a password message was expected"));
    }
    match socket.next().await {
        Some(Ok(Frontend::PasswordMessageFamily(answer))) => Ok(answer),
        _ => Err(broken("a password message was expected")),
    }
}
