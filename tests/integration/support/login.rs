//! Where to connect, and as whom.

use tokio_postgres::{Client, NoTls};

use super::{Raw, postgres_program};

pub const SUPERUSER: &str = "postgres";
/// Has the rights that a managed service gives, and is a member of the superuser, who owns most tests' tables.
pub const CONTROL: &str = "caretaker";
/// Of the superuser, and of every user that the harness creates.
pub const PASSWORD: &str = "open-sesame";
/// That password as the servers store it, hashed once. The usual 4,096 rounds would take an eighth of the tests' time.
pub const VERIFIER: &str = "SCRAM-SHA-256$1:a2V5d2F5LXRlc3Qtc2FsdA==\
    $jrlb5Za3nsWW98bC+ZCMZKOY0NO2TnLjA74loqlBP6Q=:4SJrj5mR78xZn71jX5FFd1J8jJe2tH7FOyNQJtChv0k=";

#[derive(Clone, Debug)]
pub struct Login {
    pub port: u16,
    pub database: String,
    pub user: String,
    pub password: String,
}

impl Login {
    pub fn superuser(port: u16, database: &str) -> Self {
        Self { port, database: database.into(), user: SUPERUSER.into(), password: PASSWORD.into() }
    }

    pub fn user(self, user: &str) -> Self {
        Self { user: user.into(), ..self }
    }

    pub fn password(self, password: &str) -> Self {
        Self { password: password.into(), ..self }
    }

    pub fn database(self, database: &str) -> Self {
        Self { database: database.into(), ..self }
    }

    pub fn url(&self) -> String {
        format!("postgres://{}:{}@127.0.0.1:{}/{}", self.user, self.password, self.port, self.database)
    }

    pub async fn try_connect(&self) -> Result<Client, tokio_postgres::Error> {
        let mut config = tokio_postgres::Config::new();
        config.host("127.0.0.1").port(self.port).dbname(&self.database).user(&self.user).password(&self.password);
        let (client, connection) = config.connect(NoTls).await?;
        tokio::spawn(connection);
        Ok(client)
    }

    pub async fn connect(&self) -> Client {
        self.try_connect().await.unwrap_or_else(|cause| panic!("cannot connect to {}: {cause:?}", self.url()))
    }

    pub async fn raw(&self) -> Raw {
        self.raw_with(&[]).await
    }

    /// Logs in with more startup parameters.
    pub async fn raw_with(&self, parameters: &[(&str, &str)]) -> Raw {
        let mut raw = Raw::open(self.port).await;
        let transcript = raw.log_in(self, parameters).await;
        assert_eq!(transcript.last().unwrap(), "Ready I", "cannot log in: {:?}", raw.last_error);
        raw
    }

    /// One of Postgres's client programs, set to connect here without TLS.
    pub async fn tool(&self, name: &str) -> tokio::process::Command {
        let mut command = tokio::process::Command::new(postgres_program(name).await);
        for (name, _) in std::env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"PG")) {
            command.env_remove(name);
        }
        command.env("PGHOST", "127.0.0.1").env("PGPORT", self.port.to_string()).env("PGDATABASE", &self.database);
        command.env("PGUSER", &self.user).env("PGPASSWORD", &self.password).env("PGSSLMODE", "disable");
        command.env("LC_ALL", "C").kill_on_drop(true);
        command
    }

    /// Runs pgbench, which must succeed, and returns its report.
    pub async fn pgbench(&self, arguments: &str) -> String {
        let output = self.tool("pgbench").await.args(arguments.split(' ')).output().await.unwrap();
        let report = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        assert!(output.status.success(), "pgbench {arguments} failed:\n{report}");
        report
    }
}
