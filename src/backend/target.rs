//! A database that a command is pointed at by a URL, with whom to log in as.

use std::str::FromStr;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use percent_encoding::percent_decode_str;
use tokio_postgres::{Client, NoTls};
use url::Url;

use super::{Conn, Dialer, connect_unadmitted};
use crate::config::{Address, Config, Credentials, Host, Secret};
use crate::error::{ENDED_IDLE, Error, Result, code, field};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub struct Target {
    pub dialer: Arc<Dialer>,
    pub credentials: Credentials,
}

fn invalid(message: &str) -> Error {
    Error::new(code::INVALID_PARAMETER, message).hint("Write it as postgres://user:password@host:6432/database.")
}

/// As for libpq, `PGUSER` and `PGPASSWORD` stand in for what the URL leaves out. No error quotes the URL.
impl FromStr for Target {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut url = Url::parse(text).map_err(|cause| invalid(&format!("the URL is not valid: {cause}")))?;
        let given = |part: Option<&str>, variable: &str| match part.filter(|part| !part.is_empty()) {
            Some(part) => Some(percent_decode_str(part).decode_utf8_lossy().into_owned()),
            None => std::env::var(variable).ok(),
        };
        let user = given(Some(url.username()), "PGUSER").ok_or_else(|| invalid("the URL names no user"))?;
        let password = given(url.password(), "PGPASSWORD");
        url.set_username("").and(url.set_password(None)).map_err(|()| invalid("the URL names no host"))?;
        let address = url.as_str().parse::<Address>();
        let address = address.map_err(|cause| invalid(&cause.message().replace("a machine's", "the")))?;
        Self::new(&address, &user, password.as_deref())
    }
}

impl Target {
    fn new(address: &Address, user: &str, password: Option<&str>) -> Result<Self> {
        let credentials =
            Credentials { user: user.to_owned(), password: password.map(Secret::from), ..Default::default() };
        if address.hosts.len() > 1 {
            return Err(invalid("the URL must name one host"));
        }
        Ok(Self { dialer: Dialer::new(&address.host_list(), address, CONNECT_TIMEOUT, None)?, credentials })
    }

    /// The file's proxy, as its first admin.
    pub fn of_config(config: &Config) -> Result<Self> {
        let admin = config.users.iter().find(|user| user.admin).ok_or_else(|| {
            Error::new(code::CONFIG_FILE, "the config file has no admin, who is needed to create sharded tables")
                .hint("Give a user admin = true, or give a URL.")
        })?;
        Self::proxy_of(config, &admin.name, admin.password.as_ref())
    }

    pub fn proxy_of(config: &Config, user: &str, password: Option<&Secret>) -> Result<Self> {
        let host = match config.listen.ip() {
            any if any.is_unspecified() => if any.is_ipv4() { "127.0.0.1" } else { "::1" }.to_owned(),
            host => host.to_string(),
        };
        let (hosts, database) = (vec![Host { name: host, port: config.listen.port() }], config.database.clone());
        let address = Address::new(hosts, database);
        Self::new(&address, user, password.map(Secret::expose))
    }

    pub fn name(&self) -> &str {
        &self.dialer.name
    }

    fn unreachable(&self, error: &Error) -> Error {
        Error::new(error.code(), format!("cannot connect to {}: {}", self.name(), Dialer::cause_of(error)))
    }

    /// A connection for COPY and replication.
    pub async fn open(&self, settings: &[(&str, &str)]) -> Result<Conn> {
        connect_unadmitted(&self.dialer, &self.credentials, settings, 1 << 30)
            .await
            .map_err(|error| self.unreachable(&error))
    }

    /// Dropping the client closes the connection, even in the middle of a request.
    pub async fn connect(&self) -> Result<Connection> {
        let mut login = tokio_postgres::Config::new();
        login.user(&self.credentials.user).dbname(&self.dialer.address.database).application_name("keyway");
        // The dialer has already negotiated TLS.
        login.ssl_mode(tokio_postgres::config::SslMode::Disable);
        let connecting = async {
            let (host, stream) = self.dialer.dial().await?;
            self.dialer.password(&self.credentials, host).await?.inspect(|own| _ = login.password(own.expose()));
            self.dialer.in_time(async { Ok(login.connect_raw(self.dialer.guard(stream), NoTls).await?) }).await
        };
        let (client, mut connection) = connecting.await.map_err(|error| self.unreachable(&error))?;
        let farewell = Arc::new(OnceLock::new());
        let last_words = Arc::clone(&farewell);
        let driver = tokio::spawn(async move {
            if let Err(error) = (&mut connection).await {
                let _ = last_words.set(error.into());
            }
        });
        Ok(Connection { client, driver: driver.abort_handle(), farewell })
    }
}

pub struct Connection {
    client: Client,
    driver: tokio::task::AbortHandle,
    farewell: Arc<OnceLock<Error>>,
}

impl Connection {
    /// Whether a request failed only because a proxy had ended the session before it.
    pub fn ended_idle(&self, error: &Error) -> bool {
        [Some(error), self.farewell.get()].into_iter().flatten().any(|own| own.get(field::DETAIL) == Some(ENDED_IDLE))
    }
}

impl std::ops::Deref for Connection {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.client
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.driver.abort();
    }
}
