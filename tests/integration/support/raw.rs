//! A client that sends any frames, and writes down the replies without what may differ between servers.
//!
//! A transcript has a line for each message: `Row 1|NULL`, `Complete SELECT 1`, `Error 23505`, `Ready I`, and
//! `Closed` at the end of the stream. It leaves out table OIDs, the wording of errors, and the timing of
//! ParameterStatus: the parameters that changed are listed, sorted, before `Ready`.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::{Buf, Bytes, BytesMut};
use postgres_protocol::authentication::sasl::{ChannelBinding, SCRAM_SHA_256, ScramSha256};
use rustls::pki_types::{CertificateDer, ServerName};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tokio_util::either::Either;

use super::script::{Step, strings};
use super::{Login, PATIENCE, Script};

const CANCEL_REQUEST: u32 = 80_877_102;
pub const SSL_REQUEST: u32 = 80_877_103;
pub const GSS_REQUEST: u32 = 80_877_104;

pub struct Raw {
    stream: Either<TcpStream, Box<TlsStream<TcpStream>>>,
    /// The protocol version that `log_in` asks for.
    pub version: (u16, u16),
    port: u16,
    input: BytesMut,
    /// The body of BackendKeyData.
    pub cancel_key: Vec<u8>,
    /// What the server has reported with ParameterStatus.
    pub parameters: BTreeMap<String, String>,
    /// The parameters as they were at the last ReadyForQuery.
    noted: BTreeMap<String, String>,
    /// The fields of the latest ErrorResponse, by tag.
    pub last_error: BTreeMap<char, String>,
}

impl Raw {
    /// Connects, and sends nothing.
    pub async fn open(port: u16) -> Self {
        let stream = TcpStream::connect(("127.0.0.1", port)).await.unwrap();
        stream.set_nodelay(true).unwrap();
        let (parameters, noted, last_error) = Default::default();
        let (stream, version) = (Either::Left(stream), (3, 0));
        Self { stream, version, port, input: BytesMut::new(), cancel_key: Vec::new(), parameters, noted, last_error }
    }

    /// Sends an SSLRequest or GSSENCRequest, and gives the answer.
    pub async fn ask_for_encryption(&mut self, request: u32) -> char {
        self.stream.write_all(&untagged(request, &[])).await.unwrap();
        timeout(PATIENCE, self.stream.read_u8()).await.unwrap().unwrap().into()
    }

    /// Shakes hands, offering these application protocols.
    pub async fn start_tls(self, root: &CertificateDer<'static>, protocols: &[&str]) -> std::io::Result<Self> {
        let Either::Left(tcp) = self.stream else { panic!("TLS has started already") };
        let mut roots = rustls::RootCertStore::empty();
        roots.add(root.clone()).unwrap();
        #[expect(deprecated, reason = "ring is the provider that the proxy is built with")]
        let builder = rustls::ClientConfig::builder_with_provider(rustls::crypto::ring::default_provider().into());
        let builder = builder.with_safe_default_protocol_versions().unwrap();
        let mut config = builder.with_root_certificates(roots).with_no_client_auth();
        config.alpn_protocols = protocols.iter().map(|name| name.as_bytes().to_vec()).collect();
        let name = ServerName::try_from("127.0.0.1").unwrap();
        let tls = timeout(PATIENCE, TlsConnector::from(Arc::new(config)).connect(name, tcp)).await.unwrap()?;
        Ok(Self { stream: Either::Right(Box::new(tls)), ..self })
    }

    /// The transcript has `Authentication N` for each request, and ends with `Ready I` or an error.
    pub async fn log_in(&mut self, login: &Login, parameters: &[(&str, &str)]) -> Vec<String> {
        let mut texts = vec!["user", &login.user, "database", &login.database];
        texts.extend(parameters.iter().flat_map(|&(name, value)| [name, value]).chain([""]));
        self.send(&untagged(u32::from(self.version.0) << 16 | u32::from(self.version.1), &strings(&texts))).await;
        let mut scram = ScramSha256::new(login.password.as_bytes(), ChannelBinding::unsupported());
        let mut transcript = Vec::new();
        loop {
            let Some((tag, body)) = self.receive(&transcript).await else {
                transcript.push("Closed".into());
                return transcript;
            };
            self.note(tag, body.clone(), &mut transcript);
            let reply = match (tag, body.split_first_chunk().map(|(code, data)| (u32::from_be_bytes(*code), data))) {
                (b'Z' | b'E', _) => return transcript,
                (b'R', Some((10, _))) => {
                    let length = (scram.message().len() as u32).to_be_bytes();
                    [&strings(&[SCRAM_SHA_256])[..], &length, scram.message()].concat()
                }
                (b'R', Some((11, challenge))) => {
                    scram.update(challenge).unwrap();
                    scram.message().to_vec()
                }
                (b'R', Some((12, signature))) => {
                    scram.finish(signature).expect("the server doesn't know the password");
                    continue;
                }
                _ => continue,
            };
            self.send(&[&b"p"[..], &(reply.len() as u32 + 4).to_be_bytes(), &reply].concat()).await;
        }
    }

    pub async fn play(&mut self, script: &Script) -> Vec<String> {
        let mut transcript = Vec::new();
        for step in &script.steps {
            match step {
                Step::Send(bytes) => self.send(bytes).await,
                Step::Until(wanted) => loop {
                    let Some((tag, body)) = self.receive(&transcript).await else {
                        transcript.push("Closed".into());
                        return transcript;
                    };
                    self.note(tag, body, &mut transcript);
                    if tag == *wanted || tag == b'Z' || (tag == b'E' && *wanted != b'Z') {
                        break;
                    }
                },
            }
        }
        transcript
    }

    pub async fn query(&mut self, sql: &str) -> Vec<String> {
        self.play(&Script::new().query(sql)).await
    }

    /// Sends a cancel request, and returns once the server has dealt with it.
    pub async fn cancel(&self) {
        self.cancel_with(&self.cancel_key).await;
    }

    pub async fn cancel_with(&self, key: &[u8]) {
        let mut other = Self::open(self.port).await;
        other.send(&untagged(CANCEL_REQUEST, key)).await;
        assert_eq!(other.receive(&[]).await, None, "a cancel request gets no reply");
    }

    /// Tells the server that nothing more will come.
    pub async fn hang_up(&mut self) {
        self.stream.shutdown().await.ok();
    }

    /// Reads while it writes, or a long pipeline would fill the buffers both ways. It gives up quietly on a
    /// closed connection, because the server's last words are still to be read.
    async fn send(&mut self, bytes: &[u8]) {
        let (mut reader, mut writer) = tokio::io::split(&mut self.stream);
        let read = async { while reader.read_buf(&mut self.input).await.is_ok_and(|count| count > 0) {} };
        let write = async {
            tokio::select! {
                biased;
                _ = writer.write_all(bytes) => {}
                () = read => {}
            }
        };
        timeout(PATIENCE, write).await.expect("the server stopped reading");
    }

    pub async fn frame(&mut self) -> Option<(u8, Bytes)> {
        self.receive(&[]).await
    }

    async fn receive(&mut self, so_far: &[String]) -> Option<(u8, Bytes)> {
        loop {
            if let Some(mut header) = self.input.get(..5) {
                let (tag, length) = (header.get_u8(), header.get_u32() as usize);
                if self.input.len() > length {
                    return Some((tag, self.input.split_to(1 + length).freeze().slice(5..)));
                }
            }
            self.input.reserve(1 << 16);
            match timeout(PATIENCE, self.stream.read_buf(&mut self.input)).await {
                Ok(Ok(1..)) => {}
                Ok(_) => return None,
                Err(_) => panic!("no reply came after {:#?}", &so_far[so_far.len().saturating_sub(20)..]),
            }
        }
    }

    fn note(&mut self, tag: u8, mut body: Bytes, transcript: &mut Vec<String>) {
        let body = &mut body;
        let line = match tag {
            b'S' => {
                self.parameters.insert(string(body), string(body));
                return;
            }
            b'K' => return self.cancel_key = body.to_vec(),
            b'Z' => {
                let changed = self.parameters.iter().filter(|(name, value)| self.noted.get(*name) != Some(value));
                transcript.extend(changed.map(|(name, value)| format!("Parameter {name}={value}")));
                self.noted = self.parameters.clone();
                format!("Ready {}", body.get_u8() as char)
            }
            b'E' => {
                self.last_error = fields(body);
                format!("Error {}", self.last_error[&'C'])
            }
            b'N' => {
                let fields = fields(body);
                format!("Notice {} {} {}", fields[&'S'], fields[&'C'], fields[&'M'])
            }
            b'R' => format!("Authentication {}", body.get_u32()),
            b'v' => {
                let version = format!("Version {}.{}", body.get_u16(), body.get_u16());
                (0..body.get_u32()).fold(version, |line, _| format!("{line} {}", string(body)))
            }
            b'1' => "Parsed".into(),
            b'2' => "Bound".into(),
            b'3' => "CloseComplete".into(),
            b'n' => "NoData".into(),
            b's' => "Suspended".into(),
            b'I' => "Empty".into(),
            b'c' => "CopyDone".into(),
            b'C' => format!("Complete {}", string(body)),
            b'd' => format!("CopyData {}", body.escape_ascii()),
            b'G' => format!("CopyIn {:?}", &body[..]),
            b'H' => format!("CopyOut {:?}", &body[..]),
            b't' => format!("Parameters {}", list(body, |body| body.get_u32().to_string())),
            b'T' => format!("Columns {}", list(body, column)),
            b'D' => format!("Row {}", list(body, cell)),
            _ => format!("{} {}", tag.escape_ascii(), body.escape_ascii()),
        };
        transcript.push(line);
    }
}

fn untagged(code: u32, body: &[u8]) -> Vec<u8> {
    [&(body.len() as u32 + 8).to_be_bytes(), &code.to_be_bytes(), body].concat()
}

fn string(body: &mut Bytes) -> String {
    let text = body.split_to(body.iter().position(|byte| *byte == 0).unwrap());
    body.advance(1);
    str::from_utf8(&text).map_or_else(|_| text.escape_ascii().to_string(), str::to_owned)
}

fn fields(body: &mut Bytes) -> BTreeMap<char, String> {
    std::iter::from_fn(|| Some(body.get_u8()).filter(|tag| *tag != 0).map(|tag| (tag as char, string(body)))).collect()
}

fn list(body: &mut Bytes, item: impl Fn(&mut Bytes) -> String) -> String {
    (0..body.get_u16()).map(|_| item(body)).collect::<Vec<_>>().join("|")
}

/// As `name:type:modifier:format`.
fn column(body: &mut Bytes) -> String {
    let name = string(body);
    body.advance(6);
    let (type_oid, _size, modifier, format) = (body.get_u32(), body.get_i16(), body.get_i32(), body.get_i16());
    format!("{name}:{type_oid}:{modifier}:{format}")
}

fn cell(body: &mut Bytes) -> String {
    let Ok(length) = usize::try_from(body.get_i32()) else { return "NULL".into() };
    let bytes = body.split_to(length);
    let printable = str::from_utf8(&bytes).ok().filter(|text| !text.contains(char::is_control));
    printable.map_or_else(|| bytes.escape_ascii().to_string(), str::to_owned)
}
