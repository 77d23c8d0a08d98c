//! Who may log in from where, in the manner of `pg_hba.conf`.

use std::net::IpAddr;

use ipnet::IpNet;
use serde::Deserialize;

/// A key that is left out matches any client.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields, expecting = "an [[access]] section")]
pub struct Access {
    from: Option<Vec<Origin>>,
    users: Option<Vec<String>>,
    databases: Option<Vec<String>>,
    tls: Option<bool>,
    pub method: Method,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Method {
    Password,
    /// A certificate whose common name is the user's.
    Certificate,
    CertificateAndPassword,
    Reject,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "String")]
enum Origin {
    UnixSocket,
    Network(IpNet),
}

impl TryFrom<String> for Origin {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let network = text.parse().or_else(|_| text.parse::<IpAddr>().map(IpNet::from)).ok().map(Self::Network);
        let own = if text == "local" { Some(Self::UnixSocket) } else { network };
        own.ok_or("expected an address, a network such as \"10.0.0.0/8\", or \"local\"")
    }
}

pub struct Applicant<'a> {
    /// Absent on the Unix socket.
    pub address: Option<IpAddr>,
    pub user: &'a str,
    pub database: &'a str,
    /// The database's names, if it has several.
    pub aliases: Vec<&'a str>,
    pub is_encrypted: bool,
}

impl Method {
    pub fn needs_certificate(self) -> bool {
        matches!(self, Self::Certificate | Self::CertificateAndPassword)
    }
}

impl Applicant<'_> {
    /// The first rule that matches decides. With no rules at all, anyone may give a password.
    pub fn method(&self, rules: &[Access]) -> Method {
        let has = |names: &Option<Vec<String>>, name: &str| {
            names.as_ref().is_none_or(|all| all.iter().any(|own| own == name))
        };
        let is_from = |origin: &Origin| match origin {
            Origin::UnixSocket => self.address.is_none(),
            // A listener on [::] sees IPv4 clients at mapped addresses.
            Origin::Network(network) => self.address.is_some_and(|own| network.contains(&own.to_canonical())),
        };
        let matches = |rule: &&Access| {
            rule.from.as_ref().is_none_or(|all| all.iter().any(is_from))
                && has(&rule.users, self.user)
                && self.aliases.iter().chain([&self.database]).any(|name| has(&rule.databases, name))
                && rule.tls.is_none_or(|own| own == self.is_encrypted)
        };
        let unmatched = if rules.is_empty() { Method::Password } else { Method::Reject };
        rules.iter().find(matches).map_or(unmatched, |rule| rule.method)
    }
}
