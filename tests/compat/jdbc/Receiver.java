import java.io.FileOutputStream;
import java.net.URI;
import java.nio.ByteBuffer;
import java.sql.Connection;
import java.sql.DriverManager;
import java.sql.SQLException;
import java.util.concurrent.TimeUnit;
import org.postgresql.PGConnection;
import org.postgresql.replication.PGReplicationStream;

/** Writes the stream of slot `ledger` to a file as pg_recvlogical does, for tests/integration/stream/bank.rs. */
public class Receiver {
    public static void main(String[] arguments) throws Exception {
        URI url = URI.create(arguments[0]);
        String[] login = url.getUserInfo().split(":");
        String address = "jdbc:postgresql://" + url.getHost() + ":" + url.getPort() + url.getPath()
                + "?replication=database&assumeMinServerVersion=15&preferQueryMode=simple";
        try (FileOutputStream file = new FileOutputStream(arguments[1])) {
            while (true) {
                try (Connection link = DriverManager.getConnection(address, login[0], login[1])) {
                    copy(link.unwrap(PGConnection.class).getReplicationAPI().replicationStream().logical().withSlotName("ledger")
                            .withSlotOption("proto_version", 1).withSlotOption("publication_names", "ledger")
                            .withStatusInterval(1, TimeUnit.SECONDS).start(), file);
                } catch (SQLException error) {
                    System.err.println(error.getMessage());
                    Thread.sleep(200);
                }
            }
        }
    }

    static void copy(PGReplicationStream stream, FileOutputStream file) throws Exception {
        while (true) {
            ByteBuffer message = stream.read();
            file.write(message.array(), message.arrayOffset() + message.position(), message.remaining());
            file.write('\n');
            if (message.get() == 'C') {
                stream.setFlushedLSN(stream.getLastReceiveLSN());
            }
        }
    }
}
