//! What newer clients say before they log in.

use crate::fixtures::*;
use crate::support::*;

#[tokio::test]
async fn versions_options_and_encryption_are_negotiated() {
    let (cluster, [_, b, ..]) = items(Cluster::builder()).await;
    let login = cluster.proxy_login();
    let options = [("_pq_.one", "1"), ("_pq_.two", "")];
    for (minor, options, answer, secret) in [
        (0, &[][..], None, 4),
        (0, &options, Some("3.0 _pq_.one _pq_.two"), 4),
        (1, &[], None, 4),
        (2, &[], None, 32),
        (2, &options[..1], Some("3.2 _pq_.one"), 32),
        (3, &[], Some("3.2"), 32),
        (9999, &options, Some("3.2 _pq_.one _pq_.two"), 32),
    ] {
        let mut client = Raw::open(login.port).await;
        client.version = (3, minor);
        let transcript = client.log_in(&login, options).await;
        assert_eq!(lines(&transcript[..1], "Version"), Vec::from_iter(answer), "3.{minor}");
        assert_eq!((transcript.last().unwrap().as_str(), client.cancel_key.len()), ("Ready I", 4 + secret));

        let roadblock = Roadblock::on(&cluster, 1).await;
        client.play(&Script::new().send_query(&format!("SELECT * FROM items WHERE id = {b}"))).await;
        roadblock.wait_for_queue(1).await;
        client.cancel().await;
        assert_eq!(lines(&client.play(&Script::new().until_ready()).await, "Error"), ["57014"], "3.{minor}");
        roadblock.lift().await;
        wait_until_quiet(&cluster).await;
    }

    for version in [(2, 0), (4, 0)] {
        let mut client = Raw::open(login.port).await;
        client.version = version;
        assert!(client.log_in(&login, &[]).await[0].starts_with("Error"), "{version:?}");
    }

    for requests in [&[GSS_REQUEST][..], &[GSS_REQUEST, SSL_REQUEST], &[SSL_REQUEST, GSS_REQUEST]] {
        let mut client = Raw::open(login.port).await;
        for &request in requests {
            assert_eq!(client.ask_for_encryption(request).await, 'N');
        }
        assert_eq!(client.log_in(&login, &[]).await.last().unwrap(), "Ready I", "{requests:?}");
    }
}
