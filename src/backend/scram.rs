//! SCRAM pass-through (RFC 5802). A client's proof, with the verifier that it was checked against, gives the key that proves
//! the same password to a machine. pgwire has no use for that key, so it is worked out here.

use base64::prelude::{BASE64_STANDARD, Engine};
use hmac::{Hmac, KeyInit, Mac};
use pgwire::api::auth::sasl::scram::{SCRAM_ITERATIONS, ScramSecret, random_nonce};
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use crate::config::ScramKeys;

fn hmac(key: &[u8], message: &str) -> Option<Vec<u8>> {
    Some(Hmac::<Sha256>::new_from_slice(key).ok()?.chain_update(message).finalize().into_bytes().to_vec())
}

fn xor(one: &[u8], other: &[u8]) -> Vec<u8> {
    one.iter().zip(other).map(|(one, other)| one ^ other).collect()
}

fn attribute<'a>(message: &'a str, name: &str) -> Option<&'a str> {
    message.split(',').find_map(|part| part.strip_prefix(name)?.strip_prefix('='))
}

fn decode(text: &str) -> Option<Vec<u8>> {
    BASE64_STANDARD.decode(text).ok()
}

/// What a server keeps of a password.
pub struct Verifier {
    salt: Vec<u8>,
    iterations: usize,
    stored_key: Vec<u8>,
    server_key: Vec<u8>,
}

impl Verifier {
    pub fn new(salt: Vec<u8>, salted_password: &[u8]) -> Self {
        let [client_key, server_key] =
            ["Client Key", "Server Key"].map(|name| hmac(salted_password, name).unwrap_or_default());
        Self { salt, iterations: SCRAM_ITERATIONS, stored_key: Sha256::digest(client_key).to_vec(), server_key }
    }

    /// Reads `pg_authid.rolpassword`, unless that is an MD5 hash.
    pub fn read(stored: &str) -> Option<Self> {
        let (costs, keys) = stored.strip_prefix("SCRAM-SHA-256$")?.split_once('$')?;
        let ((iterations, salt), (stored_key, server_key)) = (costs.split_once(':')?, keys.split_once(':')?);
        Some(Self {
            salt: decode(salt)?,
            iterations: iterations.parse().ok()?,
            stored_key: decode(stored_key)?,
            server_key: decode(server_key)?,
        })
    }

    pub fn has_salt(&self, salt: &[u8]) -> bool {
        self.salt == salt
    }

    pub fn secret(&self) -> ScramSecret {
        let [salt, stored_key, server_key] = [&self.salt, &self.stored_key, &self.server_key].map(Vec::clone);
        ScramSecret::Verifier { salt, iterations: self.iterations, stored_key, server_key }
    }

    /// From the three messages of a login that has succeeded.
    pub fn recover_keys(&self, first: &[u8], challenge: &str, last: &[u8]) -> Option<ScramKeys> {
        let bare = str::from_utf8(first).ok()?.splitn(3, ',').nth(2)?;
        let (unproven, proof) = str::from_utf8(last).ok()?.rsplit_once(",p=")?;
        let client_key = xor(&decode(proof)?, &hmac(&self.stored_key, &format!("{bare},{challenge},{unproven}"))?);
        let is_right: bool = Sha256::digest(&client_key)[..].ct_eq(&self.stored_key).into();
        is_right.then(|| ScramKeys { salt: self.salt.clone(), client_key, server_key: self.server_key.clone() })
    }
}

pub(super) fn salt_in(challenge: &[u8]) -> Option<Vec<u8>> {
    decode(attribute(str::from_utf8(challenge).ok()?, "s")?)
}

/// A login to a machine with those keys.
pub(super) struct Exchange {
    keys: ScramKeys,
    nonce: String,
    /// All three messages, once the last is made.
    signed: String,
}

impl Exchange {
    pub fn new(keys: ScramKeys) -> Self {
        Self { keys, nonce: random_nonce(), signed: String::new() }
    }

    pub fn first(&self) -> String {
        format!("n,,n=,r={}", self.nonce)
    }

    /// Nothing, if the machine has another verifier.
    pub fn prove(&mut self, challenge: &[u8]) -> Option<String> {
        let challenge = str::from_utf8(challenge).ok()?;
        let nonce = attribute(challenge, "r").filter(|own| own.starts_with(&self.nonce))?;
        decode(attribute(challenge, "s")?).filter(|salt| *salt == self.keys.salt)?;
        let unproven = format!("c=biws,r={nonce}");
        self.signed = format!("n=,r={},{challenge},{unproven}", self.nonce);
        let signature = hmac(&Sha256::digest(&self.keys.client_key), &self.signed)?;
        Some(format!("{unproven},p={}", BASE64_STANDARD.encode(xor(&self.keys.client_key, &signature))))
    }

    /// Whether the machine has shown that it knows the verifier.
    pub fn accepts(&self, answer: &[u8]) -> bool {
        let given = str::from_utf8(answer).ok().and_then(|own| decode(attribute(own, "v")?));
        given.zip(hmac(&self.keys.server_key, &self.signed)).is_some_and(|(given, own)| given.ct_eq(&own).into())
    }
}
