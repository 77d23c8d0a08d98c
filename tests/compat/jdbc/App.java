import java.io.StringReader;
import java.math.BigDecimal;
import java.net.URI;
import java.nio.ByteBuffer;
import java.nio.charset.StandardCharsets;
import java.sql.BatchUpdateException;
import java.sql.Connection;
import java.sql.DatabaseMetaData;
import java.sql.DriverManager;
import java.sql.PreparedStatement;
import java.sql.ResultSet;
import java.sql.SQLException;
import java.sql.Savepoint;
import java.sql.Statement;
import java.sql.Types;
import java.time.LocalDate;
import java.util.Arrays;
import java.util.Properties;
import java.util.StringJoiner;
import java.util.TreeSet;
import org.postgresql.PGConnection;
import org.postgresql.replication.PGReplicationConnection;
import org.postgresql.replication.PGReplicationStream;
import org.postgresql.replication.ReplicationSlotInfo;

/** Payments: batches, generated keys, fetch sizes, metadata, statements used past the prepare threshold, and replication. */
public class App {
    static final String INSERT = "INSERT INTO payments (account, number, amount, day, state) VALUES (?, ?, ?, ?, ?)";

    public static void main(String[] arguments) throws Exception {
        URI url = URI.create(System.getenv("DATABASE_URL"));
        String[] login = url.getUserInfo().split(":");
        String address = "jdbc:postgresql://" + url.getHost() + ":" + url.getPort() + url.getPath();
        try (Connection conn = DriverManager.getConnection(address, login[0], login[1]);
                Statement statement = conn.createStatement()) {
            statement.execute("CREATE TYPE state AS ENUM ('sent', 'settled');"
                    + "CREATE TABLE payments (id bigserial PRIMARY KEY, account bigint NOT NULL, number int,"
                    + " amount numeric(12, 2), day date, state state, UNIQUE (account, number))");
            write(conn);
            read(conn);
            describe(conn.getMetaData());
            conn.commit();
            follow(conn, address, login);
        }
    }

    static void add(PreparedStatement insert, int account, int number) throws SQLException {
        insert.setLong(1, account);
        insert.setInt(2, number);
        insert.setBigDecimal(3, BigDecimal.valueOf(number * 137L + account, 2));
        insert.setObject(4, LocalDate.of(2024, 1, 1).plusDays(number));
        insert.setObject(5, number % 2 == 0 ? "sent" : "settled", Types.OTHER);
        insert.addBatch();
    }

    static void write(Connection conn) throws SQLException {
        try (PreparedStatement insert = conn.prepareStatement(INSERT, Statement.RETURN_GENERATED_KEYS)) {
            for (int n = 0; n < 600; n++) {
                add(insert, n % 30, n / 30);
            }
            System.out.println(Arrays.stream(insert.executeBatch()).sum());
            int keys = 0;
            for (ResultSet generated = insert.getGeneratedKeys(); generated.next();) {
                keys += generated.getLong("id") > 0 ? 1 : 0;
            }
            System.out.println(keys + " keys");
        }
        conn.setAutoCommit(false);
        try (PreparedStatement insert = conn.prepareStatement(INSERT);
                PreparedStatement update = conn.prepareStatement("UPDATE payments SET amount = amount + ? WHERE number = ?")) {
            for (int n = 0; n < 8; n++) {
                update.setInt(1, n);
                update.setInt(2, n * 3);
                update.addBatch();
            }
            System.out.println(Arrays.toString(update.executeBatch()));
            Savepoint before = conn.setSavepoint();
            try {
                for (int account : new int[] {41, 42, 43, 1, 44}) {
                    add(insert, account, 0);
                }
                insert.executeBatch();
            } catch (BatchUpdateException error) {
                System.out.println(error.getSQLState());
                conn.rollback(before);
            }
        }
        conn.commit();
    }

    static void read(Connection conn) throws Exception {
        conn.unwrap(org.postgresql.PGConnection.class).getCopyAPI()
                .copyIn("COPY payments (account, amount) FROM STDIN CSV", new StringReader("51,1\n52,2\n53,3\n"));
        try (PreparedStatement one = conn.prepareStatement(
                        "SELECT amount, day, state, ARRAY[state] FROM payments WHERE account = ? AND number = 3");
                PreparedStatement many = conn.prepareStatement(
                        "SELECT state, count(*), avg(amount), max(day) FROM payments WHERE account = ANY (?) GROUP BY 1 ORDER BY 1");
                PreparedStatement all = conn.prepareStatement(
                        "SELECT account, amount FROM payments WHERE amount > ? ORDER BY amount DESC, account")) {
            all.setFetchSize(40);
            for (long n = 0; n < 8; n++) {
                one.setLong(1, n);
                many.setArray(1, conn.createArrayOf("int8", new Long[] {n, n + 1, n + 2}));
                all.setLong(1, n);
                long digest = 0;
                try (ResultSet rows = all.executeQuery()) {
                    rows.next();
                    // Other statements run while the first is suspended.
                    print(one.executeQuery());
                    print(many.executeQuery());
                    while (rows.next()) {
                        digest = digest * 31 + rows.getLong(1) + rows.getBigDecimal(2).hashCode();
                    }
                }
                System.out.println(digest);
            }
            all.setMaxRows(2);
            print(all.executeQuery());
        }
        conn.commit();
        conn.setReadOnly(true);
        conn.setTransactionIsolation(Connection.TRANSACTION_REPEATABLE_READ);
        print(conn.createStatement().executeQuery("SELECT count(*), sum(amount) FROM payments"));
        conn.commit();
        System.out.println(conn.isValid(5) + " " + conn.getSchema() + " " + conn.getTransactionIsolation());
    }

    static void describe(DatabaseMetaData meta) throws SQLException {
        print(meta.getSchemas());
        print(meta.getTables(null, null, "%", new String[] {"TABLE", "VIEW", "SEQUENCE"}));
        print(meta.getColumns(null, "public", "payments", "%"));
        print(meta.getPrimaryKeys(null, "public", "payments"));
    }

    /** Reads the table at a new slot's snapshot and then its changes, resuming once from the confirmed position. */
    static void follow(Connection conn, String address, String[] login) throws SQLException {
        Properties options = new Properties();
        options.setProperty("user", login[0]);
        options.setProperty("password", login[1]);
        options.setProperty("replication", "database");
        options.setProperty("assumeMinServerVersion", "15");
        options.setProperty("preferQueryMode", "simple");
        conn.setReadOnly(false);
        conn.setAutoCommit(true);
        try (Statement statement = conn.createStatement(); Connection link = DriverManager.getConnection(address, options)) {
            statement.execute("CREATE PUBLICATION paid FOR TABLE payments (id, account, number)");
            PGReplicationConnection api = link.unwrap(PGConnection.class).getReplicationAPI();
            ReplicationSlotInfo slot = api.createReplicationSlot().logical().withSlotName("paid").withOutputPlugin("pgoutput").make();
            for (int turn = 1; turn <= 60; turn++) {
                statement.execute("INSERT INTO payments (account, number) SELECT generate_series(" + turn + ", " + (turn + turn % 3) + "), -" + turn);
            }
            statement.execute("BEGIN; SET TRANSACTION SNAPSHOT '" + slot.getSnapshotName() + "'");
            print(statement.executeQuery("SELECT count(*), min(number) FROM payments"));
            statement.execute("COMMIT");
        }
        for (int half = 0; half < 2; half++) {
            try (Connection link = DriverManager.getConnection(address, options)) {
                PGReplicationConnection api = link.unwrap(PGConnection.class).getReplicationAPI();
                try (PGReplicationStream stream = api.replicationStream().logical().withSlotName("paid")
                        .withSlotOption("proto_version", 1).withSlotOption("publication_names", "paid").start()) {
                    for (int turn = 0; turn < 30; turn++) {
                        System.out.println(insertsOfTransaction(stream));
                    }
                    stream.setFlushedLSN(stream.getLastReceiveLSN());
                    stream.forceUpdateStatus();
                }
                if (half == 1) {
                    link.createStatement().execute("DROP_REPLICATION_SLOT paid WAIT");
                }
            }
        }
        conn.createStatement().execute("DROP PUBLICATION paid");
    }

    /** Without their ids, which each machine draws from its own share. */
    static TreeSet<String> insertsOfTransaction(PGReplicationStream stream) throws SQLException {
        TreeSet<String> rows = new TreeSet<>();
        for (ByteBuffer message = stream.read(); message.get(message.position()) != 'C'; message = stream.read()) {
            if (message.get() == 'I') {
                String[] values = new String[message.position(message.position() + 5).getShort()];
                for (int column = 0; column < values.length; column++) {
                    byte[] value = new byte[message.position(message.position() + 1).getInt()];
                    message.get(value);
                    values[column] = new String(value, StandardCharsets.UTF_8);
                }
                rows.add(values[1] + " " + values[2]);
            }
        }
        return rows;
    }

    static void print(ResultSet rows) throws SQLException {
        while (rows.next()) {
            StringJoiner line = new StringJoiner("|");
            for (int column = 1; column <= rows.getMetaData().getColumnCount(); column++) {
                line.add(rows.getString(column));
            }
            System.out.println(line);
        }
    }
}
