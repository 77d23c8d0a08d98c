//! TLS towards clients and towards machines.

use std::path::{Path, PathBuf};

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};

use crate::support::*;

struct Authority {
    issuer: CertifiedIssuer<'static, KeyPair>,
    root: PathBuf,
    folder: Scratch,
}

impl Authority {
    fn new(name: &str) -> Self {
        Self::signing_with(name, &rcgen::PKCS_ECDSA_P256_SHA256)
    }

    fn signing_with(name: &str, algorithm: &'static rcgen::SignatureAlgorithm) -> Self {
        let mut parameters = CertificateParams::default();
        parameters.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        parameters.distinguished_name.push(DnType::CommonName, name);
        let issuer = CertifiedIssuer::self_signed(parameters, KeyPair::generate_for(algorithm).unwrap()).unwrap();
        let folder = Scratch::create();
        Self { root: folder.write("root.pem", issuer.pem()), issuer, folder }
    }

    /// A certificate and its key, as PEM.
    fn issue(&self, host: &str) -> (String, String) {
        let key = KeyPair::generate().unwrap();
        let certificate = CertificateParams::new([host.to_owned()]).unwrap().signed_by(&key, &self.issuer).unwrap();
        (certificate.pem(), key.serialize_pem())
    }

    fn tls_section(&self, require: bool) -> String {
        let (certificate, key) = self.issue("127.0.0.1");
        let (certificate, key) = (self.folder.write("server.crt", certificate), self.folder.write("server.key", key));
        format!("[tls]\ncertificate = {certificate:?}\nkey = {key:?}\nrequire = {require}")
    }

    async fn certify(&self, machines: &Machines, index: usize, host: &str) {
        let (certificate, key) = self.issue(host);
        machines.write(index, "server.crt", &certificate);
        machines.write(index, "server.key", &key);
        machines.configure(index, &[("ssl", "on")]).await;
        machines.restart(index).await;
    }
}

/// The length of a long row read by psql, or psql's complaint.
async fn psql(cluster: &Cluster, mode: &str, root: &Path) -> Result<usize, String> {
    let mut psql = cluster.proxy_login().tool("psql").await;
    psql.env("PGSSLMODE", mode).env("PGSSLROOTCERT", root).args(["-XAtc", "SELECT repeat('x', 1000000)"]);
    let output = psql.output().await.unwrap();
    let length = output.stdout.trim_ascii().len();
    if output.status.success() { Ok(length) } else { Err(String::from_utf8_lossy(&output.stderr).into_owned()) }
}

#[tokio::test]
async fn clients_can_verify_the_proxy() {
    let (ours, another) = (Authority::new("ours"), Authority::new("another"));
    let cluster = Cluster::builder().config(&ours.tls_section(false)).start().await;
    assert_eq!(psql(&cluster, "verify-full", &ours.root).await, Ok(1_000_000));
    assert!(psql(&cluster, "verify-full", &another.root).await.unwrap_err().contains("certificate verify failed"));
    assert_eq!(psql(&cluster, "disable", &ours.root).await, Ok(1_000_000));
}

#[tokio::test]
async fn a_reload_brings_in_a_new_certificate_and_keeps_clients() {
    let (old, new) = (Authority::new("old"), Authority::new("new"));
    let mut cluster = Cluster::builder().config(&old.tls_section(true)).start().await;
    let login = cluster.proxy_login();
    let mut client = Raw::open(login.port).await.start_tls(old.issuer.der(), &["postgresql"]).await.unwrap();
    client.log_in(&login, &[]).await;
    let (certificate, key) = new.issue("127.0.0.1");
    old.folder.write("server.crt", certificate);
    old.folder.write("server.key", key);
    cluster.reload(&std::fs::read_to_string(cluster.config_path()).unwrap()).await;
    assert_eq!(psql(&cluster, "verify-full", &new.root).await, Ok(1_000_000));
    assert!(psql(&cluster, "verify-full", &old.root).await.is_err());
    assert_eq!(client.query("SELECT 7").await[1], "Row 7");
}

#[tokio::test]
async fn tls_starts_directly_only_for_postgres_clients() {
    let authority = Authority::new("ours");
    let cluster = Cluster::builder().config(&authority.tls_section(true)).start().await;
    let (login, root) = (cluster.proxy_login(), authority.issuer.der());
    let direct = async |protocols: &[&str]| Raw::open(login.port).await.start_tls(root, protocols).await;
    let mut client = direct(&["postgresql"]).await.unwrap();
    assert_eq!(client.log_in(&login, &[]).await.last().unwrap(), "Ready I");
    assert_eq!(client.query("SELECT 7").await[1], "Row 7");
    assert_eq!(direct(&[]).await.unwrap().log_in(&login, &[]).await, ["Closed"]);
    assert!(direct(&["h2"]).await.is_err());

    // libpq asks for GSS first if it can, and older ones name no protocol.
    let mut client = Raw::open(login.port).await;
    assert_eq!(client.ask_for_encryption(GSS_REQUEST).await, 'N');
    assert_eq!(client.ask_for_encryption(SSL_REQUEST).await, 'S');
    assert_eq!(client.start_tls(root, &[]).await.unwrap().log_in(&login, &[]).await.last().unwrap(), "Ready I");
}

#[tokio::test]
async fn passwords_are_bound_to_the_channel_by_the_certificates_own_hash() {
    for algorithm in [&rcgen::PKCS_ECDSA_P256_SHA256, &rcgen::PKCS_ECDSA_P384_SHA384] {
        let authority = Authority::signing_with("ours", algorithm);
        let cluster = Cluster::builder().config(&authority.tls_section(true)).start().await;
        for (password, complaint) in [(PASSWORD, ""), ("wrong", "password authentication failed")] {
            let mut psql = cluster.proxy_login().password(password).tool("psql").await;
            psql.env("PGSSLMODE", "require").env("PGCHANNELBINDING", "require").args(["-XAtc", "SELECT 7"]);
            let output = psql.output().await.unwrap();
            let said = String::from_utf8_lossy(&output.stderr);
            assert!(said.contains(complaint) && (output.stdout == b"7\n") == complaint.is_empty(), "{said}");
        }
    }
}

#[tokio::test]
async fn channel_binding_is_not_offered_for_a_signature_with_no_hash() {
    let authority = Authority::signing_with("ours", &rcgen::PKCS_ED25519);
    let cluster = Cluster::builder().config(&authority.tls_section(true)).start().await;
    assert_eq!(psql(&cluster, "verify-full", &authority.root).await, Ok(1_000_000));
}

#[tokio::test]
async fn required_tls_turns_plain_clients_away_before_any_password() {
    let authority = Authority::new("ours");
    let cluster = Cluster::builder().config(&authority.tls_section(true)).start().await;
    assert_eq!(psql(&cluster, "verify-full", &authority.root).await, Ok(1_000_000));
    let login = cluster.proxy_login();
    assert_eq!(Raw::open(login.port).await.log_in(&login, &[]).await, ["Error 28000"]);
}

#[tokio::test]
async fn a_proxy_with_no_certificate_declines_tls() {
    let (cluster, authority) = (Cluster::new().await, Authority::new("unused"));
    assert_eq!(psql(&cluster, "prefer", &authority.root).await, Ok(1_000_000));
    assert!(psql(&cluster, "require", &authority.root).await.unwrap_err().contains("does not support SSL"));
}

#[tokio::test]
async fn machines_are_verified() {
    let (ours, another) = (Authority::new("ours"), Authority::new("another"));
    let machines = Machines::private(2).await;
    for index in 0..2 {
        ours.certify(&machines, index, "127.0.0.1").await;
    }
    let options = format!("?sslmode=verify-full&sslrootcert={}", ours.root.display());
    let cluster = Cluster::builder().machines(machines.clone()).url_options(&options).start().await;
    cluster.sharded("items", "id", "id bigint").await;
    let client = cluster.proxy().await;
    let [_, b] = cluster.keys().await;
    let count = format!("SELECT count(*) FROM items WHERE id = {b}");
    assert_eq!(value(&client, &count).await, "0");
    let others_encrypted = "SELECT bool_and(ssl) FROM pg_stat_ssl JOIN pg_stat_activity USING (pid) \
                            WHERE datname = current_database() AND backend_type = 'client backend' \
                            AND pid <> pg_backend_pid()";
    assert_eq!(cluster.on_machines(others_encrypted).await, ["t", "t"]);

    for (authority, host) in [(&another, "127.0.0.1"), (&ours, "elsewhere.invalid")] {
        authority.certify(&machines, 1, host).await;
        let names_the_cause = async || format!("{:?}", failure(&client, &count).await).contains("certificate");
        wait_until("the certificate is refused", names_the_cause).await;
    }
    machines.configure(1, &[("ssl", "off")]).await;
    machines.restart(1).await;
    wait_until("plain text is refused", async || failure(&client, &count).await.message().contains("TLS")).await;
    ours.certify(&machines, 1, "127.0.0.1").await;
    eventually(&client, &count, "0").await;
}

/// Certificates of the kinds in Postgres's manual, and some that nobody should accept. None has alternative names.
async fn by_the_manual() -> (Scratch, PathBuf) {
    let script = r#"set -e
        request() { openssl req -new -nodes -text -out $1.csr -keyout $1.key -subj "/CN=$2"; }
        sign() { name=$1 by=$2; shift 2; openssl x509 -req -in $name.csr -text -days 9 -CA $by.crt -CAkey $by.key -CAcreateserial -out $name.crt "$@"; }
        printf 'basicConstraints = critical, CA:true' > ca.cnf
        openssl req -new -x509 -days 9 -nodes -text -out own.crt -keyout own.key -subj /CN=127.0.0.1
        request root root; openssl x509 -req -in root.csr -text -days 9 -extfile ca.cnf -signkey root.key -out root.crt
        request middle middle; sign middle root -extfile ca.cnf
        request server 127.0.0.1; sign server middle; cat middle.crt >> server.crt
        request postgres postgres; sign postgres root
        request forged postgres; sign forged server; cat server.crt >> forged.crt
        printf 'basicConstraints = CA:false' > leaf.cnf
        request pinned pinned; openssl x509 -req -in pinned.csr -days 9 -extfile leaf.cnf -signkey pinned.key -out pinned.crt
        request vouched postgres; sign vouched pinned -extfile leaf.cnf
        printf 'basicConstraints = CA:true\nkeyUsage = digitalSignature' > unfit.cnf
        request unfit unfit; sign unfit root -extfile unfit.cnf
        request misused postgres; sign misused unfit -extfile leaf.cnf; cat unfit.crt >> misused.crt
        request modern postgres; sign modern middle -extfile leaf.cnf; cat middle.crt >> modern.crt
        cat root.crt pinned.crt > clients.crt
        chmod 600 *.key"#;
    let folder = Scratch::create();
    let path = folder.write("make.sh", script).with_file_name("");
    let made = tokio::process::Command::new("sh").arg("make.sh").current_dir(&path).output().await.unwrap();
    assert!(made.status.success(), "{made:?}");
    (folder, path)
}

#[tokio::test]
async fn certificates_by_postgres_manual_work_on_both_sides() {
    let ((_folder, path), machines) = (by_the_manual().await, Machines::private(1).await);
    let read = |name: &str| std::fs::read_to_string(path.join(name)).unwrap();
    let certify = async |name: &str| {
        machines.write(0, "server.crt", &read(&format!("{name}.crt")));
        machines.write(0, "server.key", &read(&format!("{name}.key")));
        machines.write(0, "root.crt", &read("root.crt"));
        machines.configure(0, &[("ssl", "on"), ("ssl_ca_file", "root.crt")]).await;
        machines.restart(0).await;
    };
    certify("server").await;
    let at = path.display();
    let sections = format!(
        "[tls]\ncertificate = \"{at}server.crt\"\nkey = \"{at}server.key\"\nclient_ca = \"{at}clients.crt\"\n\
         [[access]]\ntls = true\nmethod = \"certificate\"\n[[access]]\nmethod = \"password\""
    );
    let options =
        format!("?sslmode=verify-full&sslrootcert={at}root.crt&sslcert={at}postgres.crt&sslkey={at}postgres.key");
    let cluster = Cluster::builder().machines(machines.clone()).url_options(&options).config(&sections).start().await;
    for name in ["postgres", "modern", "server", "forged", "vouched", "misused", "own", "none"] {
        let said = if ["postgres", "modern"].contains(&name) { "/CN=postgres\n" } else { "" };
        let mut psql = cluster.proxy_login().password("").tool("psql").await;
        psql.env("PGSSLMODE", "verify-full").env("PGSSLROOTCERT", path.join("root.crt"));
        psql.env("PGSSLCERT", format!("{at}{name}.crt")).env("PGSSLKEY", format!("{at}{name}.key"));
        let output = psql
            .args(["-XAtc", "SELECT client_dn FROM pg_stat_ssl WHERE pid = pg_backend_pid()"])
            .output()
            .await
            .unwrap();
        assert_eq!(String::from_utf8_lossy(&output.stdout), said, "{name}: {output:?}");
    }
    let config = std::fs::read_to_string(cluster.config_path()).unwrap();
    for (shown, mode, root, is_trusted) in [
        ("server", "prefer", "", true),
        ("server", "verify-ca", "own", false),
        ("own", "verify-full", "own", true),
        ("own", "verify-ca", "root", false),
        ("postgres", "verify-ca", "root", true),
        ("postgres", "verify-full", "root", false),
        ("forged", "verify-ca", "root", false),
    ] {
        certify(shown).await;
        let root = if root.is_empty() { String::new() } else { format!("&sslrootcert={at}{root}.crt") };
        std::fs::write(cluster.config_path(), config.replace(&options, &format!("?sslmode={mode}{root}"))).unwrap();
        let listed = cluster.command(&["machine", "list"]).await;
        assert_eq!(listed.stdout.contains("m1 (home)"), is_trusted, "{shown}, {mode}: {}", listed.stderr);
        assert_eq!(listed.stderr.contains("certificate"), !is_trusted, "{shown}, {mode}: {}", listed.stderr);
    }
}
