//! Opening a connection: startup, authentication, and admission to the cluster.

use std::future::poll_fn;
use std::sync::Arc;

use bytes::Bytes;
use pgwire::api::auth::md5pass::hash_md5_password;
use pgwire::api::auth::sasl::SCRAM_SHA_256_METHOD;
use pgwire::api::auth::sasl::scram::ScramClientAuth;
use pgwire::messages::Message;
use pgwire::messages::startup::{Password, SASLInitialResponse, SASLResponse, Startup};

use super::scram::Exchange;
use super::{Conn, Dialer, Stream};
use crate::config::Credentials;
use crate::error::{Result, code, field};
use crate::sql::quote;
use crate::wire::{Frame, Link, Reader, tag};

/// What a connection registers with its machine.
pub struct Admission<'a> {
    pub cluster: &'a str,
    pub proxy: &'a str,
    pub epoch: i64,
    /// The version of the catalog's routines that this proxy needs.
    pub routines: i32,
    pub home_marks: &'a HomeMarks,
}

/// What tells a cluster's home from a restored copy of it. See `keyway.knows_home`.
pub struct HomeMarks {
    pub marks: Vec<String>,
    pub progress: i64,
}

const AUTHENTICATION_OK: u32 = 0;
const CLEARTEXT: u32 = 3;
const MD5: u32 = 5;
const SASL: u32 = 10;

pub async fn connect(
    dialer: &Arc<Dialer>,
    role: &Credentials,
    admission: &Admission<'_>,
    defaults: &[(&str, &str)],
    max_frame: usize,
) -> Result<Conn> {
    let mut conn = connect_unadmitted(dialer, role, defaults, max_frame).await?;
    dialer.in_time(admit(&mut conn, admission)).await?;
    Ok(conn)
}

/// A replica can't record the connection, so each read on it checks the epoch instead.
pub async fn connect_to_replica(
    dialer: &Arc<Dialer>,
    host: usize,
    role: &Credentials,
    defaults: &[(&str, &str)],
    max_frame: usize,
) -> Result<Conn> {
    let mut conn = dialer.in_time(open(dialer, host, dialer.dial_host(host).await?, role, defaults, max_frame)).await?;
    conn.settings = Some(Arc::default());
    Ok(conn)
}

/// For work of Keyway's own, which no barrier waits for.
pub async fn connect_unadmitted(
    dialer: &Arc<Dialer>,
    role: &Credentials,
    settings: &[(&str, &str)],
    max_frame: usize,
) -> Result<Conn> {
    let (host, stream) = dialer.dial().await?;
    dialer.in_time(open(dialer, host, stream, role, settings, max_frame)).await.map_err(|error| match error.code() {
        code::CONNECTION_FAILURE => {
            let message =
                format!("machine \"{}\" refused role \"{}\": {}", dialer.name, role.user, Dialer::cause_of(&error));
            error.with(field::CODE, code::CANNOT_CONNECT).with(field::MESSAGE, message)
        }
        _ => error,
    })
}

fn start_up(conn: &mut Conn, user: &str, settings: &[(&str, &str)]) -> Result<()> {
    let mut startup = Startup::new();
    (startup.protocol_number_major, startup.protocol_number_minor) = (3, 0);
    let own = [("user", user), ("database", &conn.dialer.address.database), ("client_encoding", "UTF8")];
    startup.parameters.extend(own.iter().chain(settings).map(|&(name, value)| (name.to_owned(), value.to_owned())));
    send(conn, &startup)
}

/// Begins a login, to learn the salt of the role's password. Gives none if the machine doesn't ask this role for SCRAM.
pub async fn salt_of(dialer: &Arc<Dialer>, role: &str) -> Result<Option<Vec<u8>>> {
    let (host, stream) = dialer.dial().await?;
    let asking = async {
        let mut conn = Conn::new(Link::new(stream, &[], 1 << 16), Arc::clone(dialer), host);
        start_up(&mut conn, role, &[])?;
        if challenge(&mut conn).await?.0 != SASL {
            return Ok(None);
        }
        let first = format!("n,,n=,r={}", pgwire::api::auth::sasl::scram::random_nonce());
        send(&mut conn, &SASLInitialResponse::new(SCRAM_SHA_256_METHOD.to_owned(), Some(first.into())))?;
        Ok(Some(super::scram::salt_in(&challenge(&mut conn).await?.1).unwrap_or_default()))
    };
    dialer.in_time(asking).await
}

pub(super) async fn open(
    dialer: &Arc<Dialer>,
    host: usize,
    stream: Stream,
    role: &Credentials,
    settings: &[(&str, &str)],
    max_frame: usize,
) -> Result<Conn> {
    let mut conn = Conn::new(Link::new(stream, &[], max_frame), Arc::clone(dialer), host);
    start_up(&mut conn, &role.user, settings)?;
    authenticate(&mut conn, host, role).await?;
    while conn.is_busy() {
        if let Frame { tag: tag::BACKEND_KEY_DATA, body } = poll_fn(|cx| conn.poll_reply(cx)).await? {
            conn.pid = Reader(&body).u32()? as i32;
            conn.cancel_key = Bytes::copy_from_slice(&body[4..]);
        }
    }
    // Earlier versions would refuse it in the startup message.
    if conn.major_version >= 17 && settings.contains(&("idle_in_transaction_session_timeout", "0")) {
        conn.run("SET transaction_timeout = 0").await?;
    }
    Ok(conn)
}

async fn admit(conn: &mut Conn, admission: &Admission<'_>) -> Result<()> {
    let [cluster, machine, proxy] = [admission.cluster, &conn.dialer.name, admission.proxy].map(quote::literal);
    // The role's own defaults must not get in the way of registering.
    let admit = format!(
        "BEGIN ISOLATION LEVEL READ COMMITTED READ WRITE; SET LOCAL synchronous_commit = off; \
         SET LOCAL statement_timeout = 0; SELECT keyway.admit({cluster}, {machine}, {proxy}, {}), \
         keyway.has_routines({}), keyway.knows_home({}, {}); COMMIT",
        admission.epoch,
        admission.routines,
        quote::text_array(&admission.home_marks.marks),
        admission.home_marks.progress
    );
    let reply = match conn.run(&admit).await {
        Ok(reply) if reply.text(0, 1) == Some("t") => reply,
        Err(error) if error.code() != code::UNDEFINED_FUNCTION => return Err(error),
        _ => return Err(conn.dialer.unreachable("its catalog has yet to be upgraded")),
    };
    if reply.text(0, 2) != Some("t") {
        return Err(conn.dialer.serves_another_home());
    }
    conn.started = reply.text(0, 0).and_then(|start| start.parse().ok()).unwrap_or_default();
    conn.holder = Some(conn.dialer.holders.add(conn.pid, conn.started));
    conn.settings = Some(Arc::default());
    Ok(())
}

fn send(conn: &mut Conn, message: &impl Message) -> Result<()> {
    message.encode(&mut conn.link.output).map_err(|cause| conn.dialer.unreachable(cause))
}

/// The next Authentication message's kind and data.
async fn challenge(conn: &mut Conn) -> Result<(u32, Bytes)> {
    loop {
        if let Frame { tag: tag::AUTHENTICATION, body } = poll_fn(|cx| conn.poll_reply(cx)).await? {
            return Ok((Reader(&body).u32()?, body.slice(4..)));
        }
    }
}

async fn pass_through(conn: &mut Conn, role: &str, mut scram: Exchange) -> Result<()> {
    let dialer = Arc::clone(&conn.dialer);
    send(conn, &SASLInitialResponse::new(SCRAM_SHA_256_METHOD.to_owned(), Some(scram.first().into())))?;
    let proof = scram.prove(&challenge(conn).await?.1).ok_or_else(|| {
        let cause = format!("the password of role \"{role}\" there is not the one that it last logged in with");
        dialer.unreachable(cause).hint("Connect again.")
    })?;
    send(conn, &SASLResponse::new(proof.into()))?;
    let is_genuine = scram.accepts(&challenge(conn).await?.1);
    is_genuine.then_some(()).ok_or_else(|| dialer.unreachable("it doesn't know the password that it has accepted"))
}

async fn authenticate(conn: &mut Conn, host: usize, role: &Credentials) -> Result<()> {
    let dialer = Arc::clone(&conn.dialer);
    let (method, data) = challenge(conn).await?;
    let password = match (method, role.keys.as_ref().map(|keys| keys.0.lock().clone())) {
        (AUTHENTICATION_OK, _) => return Ok(()),
        (SASL, Some(keys)) => return pass_through(conn, &role.user, Exchange::new(keys)).await,
        _ => dialer.password(role, host).await?,
    };
    let password =
        password.ok_or_else(|| dialer.unreachable(format!("it wants a password for role \"{}\"", role.user)))?;
    let password = password.expose();
    match method {
        CLEARTEXT if !dialer.may_send_password() => Err(dialer.unreachable(super::cleartext::REFUSAL)),
        CLEARTEXT => send(conn, &Password::new(password.to_owned())),
        MD5 => send(conn, &Password::new(hash_md5_password(&role.user, password, &data))),
        SASL => {
            let failed = |cause| dialer.unreachable(cause);
            let (first, scram) =
                ScramClientAuth::new(String::new(), password.to_owned()).build_client_first().map_err(failed)?;
            send(conn, &SASLInitialResponse::new(SCRAM_SHA_256_METHOD.to_owned(), Some(first.into())))?;
            let (last, scram) = scram.build_client_final(&challenge(conn).await?.1).map_err(failed)?;
            send(conn, &SASLResponse::new(last.into()))?;
            scram.verify_server_final(&challenge(conn).await?.1).map_err(failed)
        }
        _ => Err(dialer.unreachable("it asks for a kind of authentication other than a password")),
    }
}
